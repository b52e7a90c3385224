"""Tie a process's life to its parent's, and turn requests to stop into an exception."""

import ctypes
import os
import signal
import sys
import threading
import time
from types import FrameType

_PR_SET_PDEATHSIG = 1


class Terminated(KeyboardInterrupt):
    """SIGTERM. It unwinds like Ctrl-C, so that logs are flushed and the run is marked as stopped."""


def unwind_on_sigterm() -> None:
    def handle(number: int, frame: FrameType | None) -> None:
        raise Terminated

    signal.signal(signal.SIGTERM, handle)


def die_with_parent(parent: int) -> None:
    """End this process when process `parent` ends, even by SIGKILL."""
    if sys.platform == "linux":
        # The kernel does it, so it works while this process is stuck in a collective.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        _exit_if_orphaned(parent)
    else:
        threading.Thread(target=_watch, args=(parent,), daemon=True).start()


def _watch(parent: int) -> None:
    while True:
        _exit_if_orphaned(parent)
        time.sleep(0.5)


def _exit_if_orphaned(parent: int) -> None:
    if os.getppid() != parent:
        os._exit(1)
