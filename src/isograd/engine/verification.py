"""Run the first step in the chosen layout and in plain autograd, and compare."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from isograd.comm import gather_objects, is_main
from isograd.comm.agreeing import on_main
from isograd.config.schema import Config
from isograd.engine.checkpoints.reading import open_initial_model
from isograd.engine.comparison import ENTRY_TOLERANCE, TENSOR_TOLERANCE, Comparison, compare_gradients
from isograd.engine.console import logging_to
from isograd.errors import IsogradError
from isograd.launch.process import Process
from isograd.models.assembly import assemble
from isograd.parallel.data_parallel import whole
from isograd.parallel.storage import allocate, names_by_tensor
from isograd.tasks.choosing import build_task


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
    task = build_task(config, process, open_initial_model(config))
    weights = _on_main_rank({names[0]: tensor for tensor, names in names_by_tensor(task.model).items()})
    (batch,) = task.batches(range(1, 2))
    if (
        len(skipped := [bad for own in gather_objects(task.skipped_in(batch)) for bad in own])
        == config.train.batch_size
    ):
        raise IsogradError(f"Step 1 has no sample left. The first is {skipped[0]}.")
    loss = task.accumulate_gradient(batch, step=1).loss.item()
    gradient = _on_main_rank({name: p.grad for name, p in task.named_parameters().items() if p.grad is not None})

    def judge_on_main() -> Verdict:
        plain = assemble(task.assembly.blueprint, config)
        allocate(plain.model, torch.device(process.device))
        for tensor, names in names_by_tensor(plain.model).items():
            tensor.detach().copy_(weights.pop(names[0]))
        plain_loss, expected = task.plain_gradient(plain.model)
        return Verdict(loss, plain_loss, compare_gradients(gradient, expected))

    return on_main(judge_on_main)


def _on_main_rank(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Whole, on the CPU. Collective."""
    gathered = ((name, whole(tensor)) for name, tensor in tensors.items())
    return {name: tensor.cpu() for name, tensor in gathered if is_main()}
