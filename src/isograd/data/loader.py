"""Compute batches ahead of their use, in worker processes."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import cv2
from torch.utils.data import DataLoader, Dataset

from isograd.data.forking import CheckedFork
from isograd.errors import IsogradError

T = TypeVar("T")


@dataclass(frozen=True)
class Loader:
    workers: int
    pin_memory: bool
    start_method: str | None
    while_starting: Callable[[], AbstractContextManager[None]]
    on_worker_start: Callable[[], None]

    def prefetch(self, make: Callable[[int], T], numbers: range) -> Iterator[T]:
        """`make(n)` for each of `numbers`, in order. `make` is pure, so workers cannot change a result."""
        workers = min(self.workers, len(numbers))
        if not (workers or self.pin_memory):  # a tiny model's step would notice the DataLoader
            yield from map(make, numbers)
            return
        # A forked worker needs no imports.
        start_method = self.start_method or ("fork" if sys.platform == "linux" else None)
        context = CheckedFork() if start_method == "fork" else start_method
        with self.while_starting(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="This DataLoader will create")
            batches = iter(
                DataLoader(
                    _Calls(make),
                    batch_size=None,
                    sampler=numbers,
                    num_workers=workers,
                    collate_fn=_unchanged,
                    pin_memory=self.pin_memory,
                    worker_init_fn=self._start_worker,
                    multiprocessing_context=context if workers else None,
                )
            )
        for batch in batches:
            if isinstance(batch, IsogradError):
                raise batch
            yield batch

    def _start_worker(self, worker: int) -> None:
        self.on_worker_start()
        # Thread pools do not survive a fork: a worker that used the rank's would wait forever.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        cv2.setNumThreads(0)


class _Calls(Dataset[Any], Generic[T]):
    def __init__(self, make: Callable[[int], T]) -> None:
        self._make = make

    def __getitem__(self, number: int) -> T | IsogradError:
        try:
            return self._make(number)
        except IsogradError as error:
            return error  # raised here, it would reach the user wrapped in the worker's traceback


def _unchanged(batch: T) -> T:
    return batch
