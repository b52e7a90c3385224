"""Forward and backward of the softmax loss, beside open_clip's and beside its four bare matrix products.

Exits non-zero if a target is missed. Memory is measured on Linux or on a GPU.
"""

import argparse
import multiprocessing
import platform
import re
import sys
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import torch
from open_clip.loss import ClipLoss
from results import measured, target
from torch import Tensor
from torch.nn.functional import normalize

from isograd.losses import softmax_contrastive

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LOSSES = {"isograd": softmax_contrastive, "open_clip": ClipLoss()}


def make_inputs(args: argparse.Namespace) -> list[Tensor]:
    """Unit vectors whose pairs agree a little, as early in training."""
    a, noise = torch.randn(2, args.pairs, args.dim, generator=torch.Generator().manual_seed(0))
    inputs = (normalize(a), normalize(0.1 * a + noise), torch.tensor(args.scale))
    return [tensor.to(DEVICE).requires_grad_() for tensor in inputs]


def loss_and_gradients(side: str, inputs: list[Tensor]) -> tuple[Tensor, ...]:
    loss = LOSSES[side](*inputs)
    return loss.detach(), *torch.autograd.grad(loss, inputs)


def bare_products(a: Tensor, b: Tensor) -> Callable[[], None]:
    """The logits twice and the two gradients, into memory that is already there."""
    logits, out = a.new_zeros(len(a), len(b)), torch.zeros_like(a)

    def run() -> None:
        torch.mm(a, b.T, out=logits)
        torch.mm(a, b.T, out=logits)
        torch.mm(logits, b, out=out)
        torch.mm(logits.T, a, out=out)

    return run


def seconds(run: Callable[[], object]) -> float:
    getattr(torch, DEVICE.type).synchronize()
    started = time.perf_counter()
    run()
    getattr(torch, DEVICE.type).synchronize()
    return time.perf_counter() - started


def extra_megabytes(side: str, args: argparse.Namespace) -> float:
    """The peak above what the inputs need, gradients included. Call this in a new process."""
    inputs = make_inputs(args)
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        loss_and_gradients(side, inputs)
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status_bytes("VmRSS")
    loss_and_gradients(side, inputs)
    return (_status_bytes("VmHWM") - before) / 1e6


def _status_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=16384)
    parser.add_argument("--dim", type=int, default=512)
    parser.add_argument("--scale", type=float, default=1 / 0.07)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(
        f"N={args.pairs}, d={args.dim}, scale {args.scale:.3g}, fp32, {DEVICE.type} ({platform.machine()}, "
        f"{torch.get_num_threads()} threads), torch {torch.__version__}, "
        f"open_clip {metadata.version('open_clip_torch')}"
    )

    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        memory = {side: pool.apply(extra_megabytes, (side, args)) for side in LOSSES}
    inputs = make_inputs(args)
    ours, theirs = (loss_and_gradients(side, inputs) for side in LOSSES)  # also the warm-up
    error = max(((x - y).abs().max() / y.abs().max()).item() for x, y in zip(ours, theirs, strict=True))
    runs = {side: lambda side=side: loss_and_gradients(side, inputs) for side in LOSSES}
    runs["4 products"] = bare_products(inputs[0].detach(), inputs[1].detach())
    rounds = [{name: seconds(run) for name, run in runs.items()} for _ in range(args.rounds)]

    ours, theirs, products = (measured(name, [each[name] for each in rounds]) for name in runs)
    measured("open_clip's extra memory", [memory["open_clip"]], "MB")
    measured("Speed over open_clip's", [theirs / ours], "x")
    met = [
        target("Time over the products'", ours / products, at_most=1.08),
        target("Extra memory, MB", memory["isograd"], at_most=400),
        target("Difference from open_clip's loss and gradients", error, at_most=1e-4),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
