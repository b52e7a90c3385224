"""Bring a job's ranks to one store, or say who did not come."""

import os
import socket
import time
from datetime import timedelta

import torch.distributed as dist

from isograd.errors import IsogradError, listed
from isograd.launch.environment import job_identity
from isograd.launch.process import Process

_LINGER_S = 2.0


def meet(process: Process, timeout_s: float, store_socket: socket.socket | None) -> dist.Store:
    """Returns once every rank has arrived. Rank 0 serves on `store_socket`, if its launcher has bound one."""
    address = f"{process.master_addr}:{process.master_port}"
    serves = process.is_main and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if not serves:
        _await_server(process, timeout_s, address)
    try:
        server = dist.TCPStore(
            process.master_addr,
            process.master_port,
            is_master=serves,
            timeout=timedelta(seconds=timeout_s),
            wait_for_workers=False,
            master_listen_fd=store_socket.detach() if serves and store_socket else None,
        )
    except dist.DistError as error:
        reason = str(error).splitlines()[0]
        raise IsogradError(f"The rendezvous at {address} cannot be opened: {reason} Set MASTER_PORT.") from error

    store = dist.PrefixStore(f"isograd/{job_identity()}", server)
    try:
        store.set(f"arrived/{process.rank}", "")
        if store.add("count", 1) == process.world_size:
            store.set("complete", "")
        deadline = time.monotonic() + timeout_s
        pause = 0.01
        while not store.check(["complete"]):
            if store.check(["missing"]):
                raise IsogradError(store.get("missing").decode())
            if time.monotonic() > deadline:
                store.set("missing", message := _who_is_missing(store, process.world_size, address, timeout_s))
                time.sleep(_LINGER_S if serves else 0)  # so that the others can still read it
                raise IsogradError(message)
            time.sleep(pause := min(2 * pause, 0.5))
    except dist.DistError as error:
        raise IsogradError(f"Rank 0 left the rendezvous at {address}. Its log says why.") from error
    return store


def _await_server(process: Process, timeout_s: float, address: str) -> None:
    """torch's client would retry too, but ends in pages of C++ frames."""
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            socket.create_connection((process.master_addr, process.master_port), timeout=min(timeout_s, 10)).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise IsogradError(
                    f"The rendezvous at {address} failed after {timeout_s:g} s: rank 0 is missing ({error}). "
                    "Check that it started, and that MASTER_ADDR is its machine."
                ) from error
            time.sleep(0.2)


def _who_is_missing(store: dist.Store, world_size: int, address: str, timeout_s: float) -> str:
    missing = [rank for rank in range(world_size) if not store.check([f"arrived/{rank}"])]
    return (
        f"The rendezvous at {address} failed after {timeout_s:g} s: "
        f"rank(s) {listed(missing)} of {world_size} did not arrive."
    )
