"""Gradient caching: backpropagate a whole share through a tower, holding one micro-batch's activations."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from isograd.data.randomness import derive_key
from isograd.data.rows import MicroBatch, Rows
from isograd.launch.watchdog import note_progress
from isograd.parallel.data_parallel import DataParallel
from isograd.tasks.precision import seed_dropout


@dataclass(frozen=True)
class FirstPass:
    embeddings: Tensor  # a leaf, on which the loss leaves its gradient
    kept: Tensor | None  # the last micro-batch's embeddings, with their graph
    to_replay: list[MicroBatch]
    dropout_key: int


@dataclass(frozen=True)
class CachingTower:
    """All methods are collective."""

    parallel: DataParallel
    micro_batch_size: int | None
    device: torch.device
    autocast: bool
    frozen: bool

    def first_pass(self, rows: Rows, dropout_key: int) -> FirstPass:
        """Embed `rows`. The last micro-batch keeps its graph, so a share that fits is never replayed."""
        if self.frozen:
            return FirstPass(self._embed_rows(rows), None, [], dropout_key)
        *to_replay, last = self._micro_batches(rows)
        with torch.no_grad():
            cached = [self._forward(micro_batch, dropout_key) for micro_batch in to_replay]
        with self.parallel.accumulating(last=not to_replay):
            kept = self._forward(last, dropout_key)
        return FirstPass(torch.cat([*cached, kept.detach()]).requires_grad_(), kept, to_replay, dropout_key)

    def backpropagate(self, first: FirstPass) -> None:
        """Carry the gradient on `first.embeddings` into the parameters, and sum it over the ranks."""
        if first.kept is None:
            return
        assert first.embeddings.grad is not None
        sizes = [micro_batch.size for micro_batch in first.to_replay]
        *grads, kept_grad = first.embeddings.grad.split([*sizes, len(first.kept)])
        with self.parallel.accumulating(last=not grads):
            first.kept.backward(kept_grad)
        for number, (micro_batch, grad) in enumerate(zip(first.to_replay, grads, strict=True), 1):
            with self.parallel.accumulating(last=number == len(grads)):
                self._forward(micro_batch, first.dropout_key).backward(grad)

    def embed(self, rows: Rows) -> Tensor:
        """One embedding per sample, with dropout off."""
        return rows.per_sample(self._embed_rows(rows))

    def run_plainly(self, inputs: dict[str, Tensor]) -> Tensor:
        """In float32, with dropout off."""
        with self._evaluating():
            return self.parallel.module(**inputs)

    def _embed_rows(self, rows: Rows) -> Tensor:
        with self._evaluating():
            return torch.cat([self._forward(micro_batch, 0) for micro_batch in self._micro_batches(rows)])

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self.parallel.module.eval()
        with torch.no_grad():
            yield
        self.parallel.module.train()
        self.parallel.release()

    def _micro_batches(self, rows: Rows) -> list[MicroBatch]:
        own = max(1, rows.count_micro_batches(self.micro_batch_size))  # an empty share still joins the reduction
        return rows.micro_batches(self.micro_batch_size, self.parallel.passes_needed(own))

    def _forward(self, micro_batch: MicroBatch, dropout_key: int) -> Tensor:
        note_progress()
        seed_dropout(derive_key(dropout_key, micro_batch.first_sample), self.device)
        inputs = {name: tensor.to(self.device, non_blocking=True) for name, tensor in micro_batch.inputs.items()}
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast):
            return self.parallel.module(**inputs)[: micro_batch.size]
