"""Let training loops take turns, step by step, each in a process of its own so that its memory is its own."""

import multiprocessing
import os
import resource
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

import torch

Side = Callable[[Callable[[], None]], None]
"""Trains, and calls its argument between turns."""


@dataclass
class Measured:
    seconds: list[float] = field(default_factory=list)
    peak_mb: float = 0.0  # of the GPU if there is one, else the resident size

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def __str__(self) -> str:
        return f"{self.median:7.3f} s  ({min(self.seconds):.3f} to {max(self.seconds):.3f})  {self.peak_mb:6,.0f} MB"


def take_turns(sides: Mapping[str, Side], rounds: int) -> dict[str, Measured]:
    """The first turn, which includes the start, is not counted."""
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    results = {name: Measured() for name in sides}
    try:
        for name, side in sides.items():
            pipes[name], theirs = context.Pipe()
            processes.append(context.Process(target=_serve, args=(side, theirs)))
            processes[-1].start()
            theirs.close()
        for number in range(rounds + 1):
            for name, pipe in pipes.items():
                pipe.send(None)
                seconds, results[name].peak_mb = pipe.recv()
                results[name].seconds += [seconds] * (number > 0)
    finally:
        for process in processes:
            process.kill()
    for name, result in results.items():
        print(f"{name:34} {result}")
    return results


def _serve(side: Side, pipe: Connection) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    pipe.recv()
    started = time.perf_counter()

    def between_turns() -> None:
        nonlocal started
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        pipe.send((time.perf_counter() - started, peak / 1e6))
        pipe.recv()
        started = time.perf_counter()

    side(between_turns)
