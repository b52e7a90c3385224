"""Where a step's time goes. On a GPU the marks are events in its stream, so that nothing waits for them."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

PHASES = ("data", "forward", "loss", "backward", "communication", "optimizer", "other")


@dataclass
class _Marks:
    on_gpu: bool = False
    traced: bool = False
    made: list[tuple[str, Any]] = field(default_factory=list)  # none outside a step


_marks = _Marks()  # one per process, as its steps are


def begin_step(device: torch.device, traced: bool) -> None:
    _marks.on_gpu, _marks.traced = device.type == "cuda", traced
    _marks.made = [("other", _now())]


def end_step() -> dict[str, float]:
    """The seconds in each phase. Waits for the device."""
    made, _marks.made = [*_marks.made, ("other", _now())], []
    if _marks.on_gpu:
        made[-1][1].synchronize()
    seconds = dict.fromkeys(PHASES, 0.0)
    for (name, start), (_, stop) in itertools.pairwise(made):
        seconds[name] += start.elapsed_time(stop) / 1000 if _marks.on_gpu else stop - start
    return seconds


def switch_to(name: str) -> None:
    """Until the enclosing `phase` ends, or the next switch."""
    if _marks.made:
        _marks.made.append((name, _now()))


@contextmanager
def phase(name: str) -> Iterator[None]:
    outer = _marks.made[-1][0] if _marks.made else "other"
    switch_to(name)
    try:
        with torch.profiler.record_function(name) if _marks.traced else nullcontext():
            yield
    finally:
        switch_to(outer)


def _now() -> Any:
    if not _marks.on_gpu:
        return time.perf_counter()
    (event := torch.cuda.Event(enable_timing=True)).record()
    return event
