"""Tie a process's life to its parent's, and turn requests to stop into an exception."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

_PR_SET_PDEATHSIG = 1


class Terminated(KeyboardInterrupt):
    """SIGTERM. It unwinds like Ctrl-C, so that logs are flushed and the run is marked as stopped."""


def unwind_on_sigterm() -> None:
    def handle(number: int, frame: FrameType | None) -> None:
        raise Terminated

    signal.signal(signal.SIGTERM, handle)


def die_with_parent(parent: int) -> None:
    """End this process when its parent process, `parent`, ends, even by SIGKILL."""
    if sys.platform == "linux":
        # The kernel does it, so it works while this process is stuck in a collective.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)
    else:
        _exit_after(lambda: _await_orphaning(parent))


def die_with_starter() -> None:
    """For a child of multiprocessing, whose parent may be a fork server rather than the process that started it."""
    starter = multiprocessing.parent_process()
    assert starter is not None
    if starter.pid == os.getppid():
        die_with_parent(os.getppid())
    else:
        _exit_after(starter.join)


def exit_rank(message: str, status: int, rank: str, wait_s: float) -> NoReturn:
    """End one rank of a failed job, saying why after `wait_s` unless its launcher ends it first."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(status))
    time.sleep(wait_s)
    sys.stdout.flush()
    print(f"[rank {rank}] {message}", file=sys.stderr, flush=True)
    os._exit(status)  # a normal exit may wait on collectives that will never complete


def _exit_after(wait: Callable[[], object]) -> None:
    def watch() -> None:
        wait()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _await_orphaning(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
