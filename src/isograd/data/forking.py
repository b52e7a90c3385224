"""Fork loader workers from a process that has threads.

If another thread, such as one of gloo's, holds a lock of the interpreter at that moment, the child never wakes
(seen in Python 3.11.7). It is rare, but a long run forks at every evaluation. So a child must answer, or is replaced.
"""

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.context import ForkContext
from typing import Any

from isograd.errors import IsogradError

ANSWER_S = 10.0
_TRIES = 5


class _Worker:
    """Stands in for a daemon process."""

    def __init__(self, target: Callable[..., None], args: tuple[Any, ...]) -> None:
        self._call = (target, args)
        self._process: Any = None

    def start(self) -> None:
        context = multiprocessing.get_context("fork")
        for _ in range(_TRIES):
            reader, writer = context.Pipe(duplex=False)
            with reader:
                with writer:
                    self._process = context.Process(target=_answer_and_run, args=(writer, *self._call), daemon=True)
                    self._process.start()
                if reader.poll(ANSWER_S):
                    return
            self._process.kill()
            self._process.join()
        raise IsogradError("Forked loader workers do not start. Set cluster.start_method=forkserver.")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._process, name)


class CheckedFork(ForkContext):
    Process = _Worker  # type: ignore[assignment]


def _answer_and_run(answer: Connection, target: Callable[..., None], args: tuple[Any, ...]) -> None:
    answer.close()  # the last open end, so the parent sees it
    target(*args)
