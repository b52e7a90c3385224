"""Let real commands take turns, a few steps at a time. All processes of the others are suspended meanwhile."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from results import ISOGRAD

STEP_LINE = "A step has ended."  # for a peer's script to print
_POLL_S = 0.01


@dataclass
class Side:
    """It runs in a folder of its own. Each match of `pattern` in `file` there is a step."""

    command: Sequence[object]
    environment: Mapping[str, str] = field(default_factory=dict)
    file: str = "output.txt"
    pattern: str = STEP_LINE
    step_seconds: list[float] = field(default_factory=list)  # a mean for each turn but the first
    total_seconds: float = 0.0
    peak_mb: float = 0.0  # the highest resident size of its largest process


def isograd_side(*overrides: object, **environment: str) -> Side:
    return Side([ISOGRAD, "train", *overrides, "run_dir=run"], environment, "run/metrics.jsonl", "\n")


def take_turns(sides: Mapping[str, Side], rounds: int, steps: int = 1, to_the_end: bool = False) -> None:
    """The first turn, which includes the start, counts only in the total."""
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(contextlib.closing(_Job(side))) for side in sides.values()]
        for number in range(rounds + 1):
            for job in jobs:
                job.run(steps, counted=number > 0)
        for job in jobs if to_the_end else ():
            job.run(None, counted=False)


class _Job:
    def __init__(self, side: Side) -> None:
        self._side = side
        self._folder = tempfile.TemporaryDirectory()
        self._output = Path(self._folder.name, "output.txt")
        self._process: psutil.Popen | None = None
        self._bytes_read = self._steps_seen = 0

    def run(self, steps: int | None, counted: bool) -> None:
        side, started, before = self._side, time.perf_counter(), self._steps()
        if self._process is None:
            with self._output.open("w") as output:
                environment = os.environ | {"PYTHONUNBUFFERED": "1", **side.environment}
                options = {"stdout": output, "stderr": subprocess.STDOUT, "cwd": self._folder.name, "env": environment}
                self._process = psutil.Popen([str(word) for word in side.command], **options)
        self._to_all("resume")
        while steps is None or (done := self._steps() - before) < steps:
            if (status := self._process.poll()) is not None:
                if status != 0 or steps is not None:
                    sys.exit(f"{side.command} has ended with {status}:\n{self._output.read_text()[-3000:]}")
                break
            time.sleep(_POLL_S)
        family = self._to_all("suspend")
        side.total_seconds += (seconds := time.perf_counter() - started)
        side.step_seconds += [seconds / done] if counted else []
        for process in family:
            with contextlib.suppress(OSError, IndexError):
                peak = re.findall(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())[0]
                side.peak_mb = max(side.peak_mb, int(peak) * 1024 / 1e6)

    def close(self) -> None:
        if self._to_all("kill"):
            self._process.wait()
        self._folder.cleanup()

    def _steps(self) -> int:
        """Reads only what is new: this takes its time from the cores that are measured."""
        with contextlib.suppress(FileNotFoundError), Path(self._folder.name, self._side.file).open("rb") as file:
            file.seek(self._bytes_read)
            lines = b"".join(file.read().rpartition(b"\n")[:2])
            self._bytes_read += len(lines)
            self._steps_seen += lines.count(self._side.pattern.encode())
        return self._steps_seen

    def _to_all(self, action: str) -> list[psutil.Process]:
        if self._process is None or self._process.poll() is not None:
            return []
        for process in (family := [self._process, *self._process.children(recursive=True)]):
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(process, action)()
        return family
