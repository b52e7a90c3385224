import logging.handlers
import multiprocessing
import resource
import socket
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from isograd import comm
from isograd.comm import shared_memory
from isograd.errors import IsogradError
from tests.ranks import run_ranks


def build():
    return {"builder": comm.rank(), "numbers": np.arange(5000), "words": pa.array(["one", "two"])}


def mapping_of(address):
    """The file behind an address, as (inode, name)."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, _, _, inode, *name = line.split(maxsplit=5)
        if int(span.split("-")[0], 16) <= address < int(span.split("-")[1], 16):
            return inode, "".join(name)
    raise AssertionError("not mapped")


def files_of(shared):
    value = shared.value
    assert (value["numbers"].sum(), value["words"].to_pylist()) == (sum(range(5000)), ["one", "two"])
    return {mapping_of(value["numbers"].ctypes.data), mapping_of(value["words"].buffers()[2].address)}


def share_on_hosts(hosts):
    socket.gethostname = lambda: hosts[comm.rank()]
    multiprocessing.current_process().authkey = f"key of {comm.rank()}".encode()  # as if started by srun
    shared = comm.share_on_node(build)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        (file,) = files_of(shared) | pool.apply(files_of, [shared])
    assert not shared.value["numbers"].flags.writeable
    comm.barrier()
    return shared.value["builder"], bytes(multiprocessing.current_process().authkey), file


def test_each_node_builds_one_nameless_copy_and_keeps_its_own_key():
    builders, keys, files = zip(*run_ranks(4, share_on_hosts, "abaa"), strict=True)
    assert builders == (0, 1, 0, 0)
    assert keys == (b"key of 0", b"key of 1", b"key of 0", b"key of 0")
    assert files[0] == files[2] == files[3] != files[1]
    # With no name, the file goes with its last process, however that ends.
    assert all(name.startswith("/dev/shm/") and name.endswith("(deleted)") for _, name in files)


def share_with_full_memory():
    write = shared_memory._write

    def write_with_a_quota(folder, *rest):
        _, hard = limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, hard) if folder == "/dev/shm" else limits)
        try:
            return write(folder, *rest)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    shared_memory._write = write_with_a_quota
    shared_memory.log.addHandler(notices := logging.handlers.BufferingHandler(9))
    return (
        files_of(shared := comm.share_on_node(build)),
        [r.getMessage() for r in notices.buffer],
        shared.value["builder"],
    )


def test_data_that_shared_memory_cannot_hold_goes_to_a_mapped_file_with_a_notice():
    ((files, notices, _), (other_files, _, builder)) = run_ranks(2, share_with_full_memory)
    assert (files, builder) == (other_files, 0)
    assert not any(name.startswith("/dev/shm") for _, name in files)
    assert "so a mapped file in" in notices[0]


def check_failures():
    with pytest.raises(IsogradError, match="cannot be shared"):
        comm.share_on_node(threading.Lock)
    with pytest.raises(IsogradError, match="division by zero"):
        comm.share_on_node(lambda: 1 / 0)


def test_a_failed_build_raises_on_every_rank_of_the_node():
    run_ranks(2, check_failures)
