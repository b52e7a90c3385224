"""The training loop. It knows no task."""

import logging
import math
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from isograd.comm import object_group, world_size
from isograd.config.schema import Config
from isograd.engine.checkpoints.manifest import Progress
from isograd.engine.checkpoints.saving import Checkpoints
from isograd.engine.optimizer import learning_rate
from isograd.engine.recorder import Recorder
from isograd.errors import IsogradError
from isograd.launch.signals import Stopped, requested
from isograd.launch.watchdog import note_progress
from isograd.parallel import clip_grad_norm_
from isograd.tasks.interface import Task

STEP_METRICS = ("loss", "grad_norm")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loop:
    """Collective."""

    task: Task
    optimizer: Optimizer
    recorder: Recorder
    checkpoints: Checkpoints
    config: Config
    total_steps: int
    export: Path

    def run(self, progress: Progress | None) -> Stopped | None:
        """From the start or from `progress`, to the end or to a request to stop."""
        if progress:
            self._conclude(progress)
        steps = range(progress.step + 1 if progress else 1, self.total_steps + 1)
        started = time.perf_counter()
        for step, batch in zip(steps, self.task.batches(steps), strict=True):
            if progress and step == steps[0]:
                self._rehearse(batch, step)
            progress = self._train(batch, step, progress.skipped_in_a_row if progress else 0, started)
            if step == steps[0]:
                self.checkpoints.require_storable()
            stop = self._agree_on_stopping()
            if stop or self.checkpoints.due(step):
                self.checkpoints.save(progress)  # first, so that a bad evaluation file cannot cost the model
            if stop:
                self.recorder.record(progress.row)
                self.checkpoints.writer.finish()
                return Stopped(stop, f"Stopped by {signal.Signals(stop).name} after step {step}, which is saved.")
            self._conclude(progress)
            started = time.perf_counter()
        self.checkpoints.writer.finish()
        return None

    def _train(self, batch: Any, step: int, skipped_in_a_row: int, started: float) -> Progress:
        report = self.task.accumulate_gradient(batch, step)
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        # The norm is global, so all ranks take the same branch.
        grad_norm = clip_grad_norm_(parameters, self.config.optim.clip_norm).item()
        lr = learning_rate(self.config.optim, step, self.total_steps)
        if math.isfinite(grad_norm):
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            self.optimizer.step()
            self.task.after_update()
            skipped_in_a_row = 0
        else:
            log.warning("Step %d is skipped: its gradient is not finite.", step)
            skipped_in_a_row += 1
        self.optimizer.zero_grad()
        note_progress()

        row = {"step": step, "loss": report.loss.item(), "grad_norm": grad_norm, "lr": lr, "samples": report.samples}
        row |= {name: value.item() for name, value in report.extras.items()}
        row |= {"samples_per_s": report.samples / (time.perf_counter() - started), "skipped": skipped_in_a_row > 0}
        if skipped_in_a_row >= self.config.train.max_skipped_steps:
            self.recorder.record(row)
            raise _diverged(step, skipped_in_a_row)
        every = self.config.eval.every
        return Progress(step, row, step == self.total_steps or bool(every and step % every == 0), skipped_in_a_row)

    def _conclude(self, progress: Progress) -> None:
        """All of a step that comes after its checkpoint, and that a resumed run therefore does again."""
        row, last = dict(progress.row), progress.step == self.total_steps
        evaluates = progress.evaluates or last
        try:
            if last:
                self.task.export(self.export)
            if evaluates:
                row |= {f"eval/{name}": score for name, score in self.task.evaluate().items()}
            self.checkpoints.judge(progress, row)
            if evaluates:
                self.recorder.show(self.task.preview(), progress.step, last)
        finally:
            self.recorder.record(row)

    def _rehearse(self, batch: Any, step: int) -> None:
        """DDP regroups its buckets after one pass. On three ranks or more, that changes how their sums round."""
        if world_size() > 2:
            self.task.accumulate_gradient(batch, step)
            self.optimizer.zero_grad()

    def _agree_on_stopping(self) -> int:
        """The signal that any rank has got, or 0. A save that has failed raises here, on all ranks at once."""
        news = torch.tensor([requested(), self.checkpoints.writer.failed])
        if world_size() > 1:
            dist.all_reduce(news, dist.ReduceOp.MAX, object_group())
        stop, failed = news.tolist()
        if failed:
            self.checkpoints.writer.finish()
        return stop


def _diverged(step: int, skipped: int) -> IsogradError:
    return IsogradError(
        f"The gradient was not finite in {skipped} steps in a row, up to step {step}. "
        "Lower optim.lr or add optim.warmup_steps; train.max_skipped_steps sets this limit."
    )
