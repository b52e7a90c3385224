"""Run the first step in the chosen layout and in plain autograd, and compare."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from isograd.comm import gather_objects
from isograd.config.schema import Config
from isograd.engine.checkpoints.reading import open_initial_model
from isograd.engine.comparison import ENTRY_TOLERANCE, TENSOR_TOLERANCE, Comparison, compare_gradients
from isograd.engine.console import logging_to
from isograd.errors import IsogradError
from isograd.launch.process import Process
from isograd.models.clip import Fill
from isograd.parallel.data_parallel import whole
from isograd.tasks.contrastive.task import ContrastiveTask
from isograd.tasks.plain_reference import plain_gradient


@dataclass(frozen=True)
class Verdict:
    loss: float
    plain_loss: float
    comparison: Comparison

    @property
    def same(self) -> bool:
        return self.comparison.same and abs(self.loss - self.plain_loss) <= 1e-4 * max(1, abs(self.plain_loss))


def verify(config: Config, process: Process) -> None:
    """Print the verdict, and raise on every rank if the gradients differ. Collective."""
    with logging_to(None, console=process.is_main):
        verdict = judge(config, process)
    found = verdict.comparison
    if process.is_main:
        print(
            f"Step 1 of {config.train.batch_size} samples on {process.world_size} rank(s) ({process.device}, "
            f"{config.parallelism.strategy}), against plain autograd. Both in fp32, with dropout off.\n"
            f"loss                         {verdict.loss:.7f}, plain {verdict.plain_loss:.7f}\n"
            f"largest gradient difference  {found.entry_error:.2e} of the largest entry "
            f"(limit {ENTRY_TOLERANCE:.0e}) in {found.entry_parameter}\n"
            f"worst tensor                 {found.tensor_error:.2e} of its norm "
            f"(limit {TENSOR_TOLERANCE:.0e}) in {found.tensor_parameter}",
            flush=True,
        )
        if verdict.same:
            print("PASS: the gradients are the same.", flush=True)
    if not verdict.same:
        raise IsogradError("FAIL: this layout does not give the plain result.")


def judge(config: Config, process: Process) -> Verdict:
    """Collective. Every rank gets the verdict of rank 0, which runs the plain side."""
    config = dataclasses.replace(
        config,
        model=dataclasses.replace(config.model, dropout=0.0),
        train=dataclasses.replace(config.train, precision="fp32"),
    )
    config, saved = open_initial_model(config)
    loss, gradient = _fast_gradient(config, process, saved)
    verdict = None
    if process.is_main:
        plain_loss, plain = plain_gradient(config, torch.device(process.device), saved)
        verdict = Verdict(loss, plain_loss, compare_gradients(gradient, plain))
    shared = gather_objects(verdict)[0]
    assert shared is not None
    return shared


def _fast_gradient(config: Config, process: Process, saved: Fill | None) -> tuple[float, dict[str, Tensor]]:
    task = ContrastiveTask(config, process, saved)
    (batch,) = task.batches(range(1, 2))
    loss = task.accumulate_gradient(batch, step=1).loss.item()
    gradient = {}
    for name, parameter in task.named_parameters().items():
        if parameter.grad is not None:
            gathered = whole(parameter.grad)
            if process.is_main:
                gradient[name] = gathered.cpu()
    return loss, gradient
