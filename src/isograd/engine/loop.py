"""The training loop. It knows no task."""

import logging
import math
import time
from pathlib import Path

from torch.optim import Optimizer

from isograd.config.schema import Config
from isograd.engine.optimizer import learning_rate
from isograd.engine.recorder import Recorder
from isograd.errors import IsogradError
from isograd.parallel import clip_grad_norm_
from isograd.tasks.interface import Task

log = logging.getLogger(__name__)


def run_steps(
    task: Task, optimizer: Optimizer, recorder: Recorder, config: Config, total_steps: int, export: Path
) -> None:
    parameters = list(task.named_parameters().values())
    steps = range(1, total_steps + 1)
    skipped_in_a_row = 0
    started = time.perf_counter()
    for step, batch in zip(steps, task.batches(steps), strict=True):
        report = task.accumulate_gradient(batch, step)
        # The norm is global, so all ranks take the same branch.
        grad_norm = clip_grad_norm_(parameters, config.optim.clip_norm).item()
        lr = learning_rate(config.optim, step, total_steps)
        if math.isfinite(grad_norm):
            _update(optimizer, lr)
            task.after_update()
            skipped_in_a_row = 0
        else:
            log.warning("Step %d is skipped: its gradient is not finite.", step)
            skipped_in_a_row += 1
        optimizer.zero_grad()

        row = {"step": step, "loss": report.loss.item(), "grad_norm": grad_norm, "lr": lr, "samples": report.samples}
        row |= {name: value.item() for name, value in report.extras.items()}
        row |= {"samples_per_s": report.samples / (time.perf_counter() - started), "skipped": skipped_in_a_row > 0}
        try:
            if skipped_in_a_row >= config.train.max_skipped_steps:
                raise _diverged(step, skipped_in_a_row)
            if step == total_steps:
                task.export(export)  # first, so that a bad evaluation file cannot cost the model
            if step == total_steps or (config.eval.every and step % config.eval.every == 0):
                row |= {f"eval/{name}": score for name, score in task.evaluate().items()}
                recorder.show(task.preview(), step, last=step == total_steps)
        finally:
            recorder.record(row)
        started = time.perf_counter()


def _update(optimizer: Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr
    optimizer.step()


def _diverged(step: int, skipped: int) -> IsogradError:
    return IsogradError(
        f"The gradient was not finite in {skipped} steps in a row, up to step {step}. "
        "Lower optim.lr or add optim.warmup_steps; train.max_skipped_steps sets this limit."
    )
