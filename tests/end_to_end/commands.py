"""Start the real command line, as a user would."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
TRAIN = [sys.executable, str(ROOT / "train.py")]
ISOGRAD = [str(Path(sys.executable).with_name("isograd"))]
WITH_ISOGRAD = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


@contextlib.contextmanager
def started(command, cwd, **options):
    """A process in a group of its own, as a shell's job is, with its output in `cwd`/output.txt."""
    with (Path(cwd) / "output.txt").open("w") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT} | options
        process = subprocess.Popen(
            [str(word) for word in command], cwd=cwd, start_new_session=True, preexec_fn=_heed_ctrl_c, **streams
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, 9)
            process.wait()


def _heed_ctrl_c():
    """Tests that were started in the background would pass on that it is ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def run(command, cwd, **options):
    with started(command, cwd, **options) as process:
        return process.wait(timeout=400), output_in(cwd)


def output_in(cwd):
    return (Path(cwd) / "output.txt").read_text()


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
