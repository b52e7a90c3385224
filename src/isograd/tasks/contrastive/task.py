"""The contrastive task: one code path for the gradient of a global batch, in any layout."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import normalize

from isograd.comm import gather_objects, is_main, node_group
from isograd.comm.agreeing import on_all_ranks
from isograd.config.schema import Config
from isograd.data.batches import PairBatch, PairTransform
from isograd.data.order import Order, share_of
from isograd.data.randomness import derive_key
from isograd.data.samples import Skipped
from isograd.data.sharing import open_splits_on_node
from isograd.data.sources import BadSample, Source, spread
from isograd.errors import ConfigError, IsogradError
from isograd.launch.process import Process
from isograd.losses import sigmoid_contrastive, softmax_contrastive
from isograd.models.blueprint import Saved
from isograd.models.export import export_model
from isograd.tasks.contrastive.encoders import Encoders
from isograd.tasks.contrastive.evaluation import Evaluator, score_names
from isograd.tasks.interface import Preview, StepReport

log = logging.getLogger(__name__)


class ContrastiveTask:
    """Implements `Task`. Building it is collective."""

    def __init__(self, config: Config, process: Process, saved: Saved | None = None) -> None:
        self._config = config
        self._process = process
        self.splits = splits = open_splits_on_node(config.data)
        self._order = Order.of(splits.train, config.train.batch_size, config.seed, config.data.shuffle_block)
        self.data_fingerprint = _agreed_fingerprint(splits.train, config)
        if config.loss.mask_same_label and not any(map(splits.train.label_name, spread(len(splits.train), 1000))):
            raise ConfigError("loss.mask_same_label", "loss.mask_same_label is set, but the data has no labels.")
        self.score_names = score_names(splits, config)
        self.extra_names = ["scale", *["bias"] * (config.loss.kind == "sigmoid")]
        _show_an_example(splits.train, config)
        if not splits.eval:
            log.info("There is no evaluation data, so evaluation is skipped. Set data.eval_path to have it.")

        self.encoders = Encoders(config, process, splits.train, saved)
        self.model = self.encoders.assembly.model
        self.image_tower, self.text_tower = self.encoders.image_tower, self.encoders.text_tower
        self._evaluator = Evaluator(self.encoders, splits, config)

    @property
    def steps_per_epoch(self) -> int:
        return self._order.steps_per_epoch

    def named_parameters(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def batches(self, steps: range) -> Iterator[PairBatch]:
        make = partial(_read_share, self.encoders.transform, self.splits.train, self._order, self._process)
        return self.encoders.loader.prefetch(make, steps)

    def skipped_in(self, batch: PairBatch) -> Sequence[Skipped]:
        return batch.skipped

    def accumulate_gradient(self, batch: PairBatch, step: int) -> StepReport:
        towers = {"image": (self.image_tower, batch.images), "text": (self.text_tower, batch.texts)}
        passes = {
            name: (tower, rows, tower.first_pass(rows, derive_key(self._config.seed, name, step)))
            for name, (tower, rows) in towers.items()
            if tower and rows
        }
        embeddings = {name: rows.per_sample(first.embeddings) for name, (_, rows, first) in passes.items()}
        extras = {"scale": self.model.logit_scale.exp().reshape(())}
        if self._config.loss.kind == "sigmoid":
            extras["bias"] = self.model.logit_bias.clone().reshape(())
        loss = self._loss(batch.split(embeddings.get("image"), embeddings["text"]), extras, batch)
        # This stops at the embeddings, so the loss's collectives and the towers' come in one order on all ranks.
        loss.backward()
        for parameter in self.model.parameters(recurse=False):
            if parameter.requires_grad and self._process.world_size > 1:
                dist.all_reduce(parameter.grad)
        for tower, _, first in passes.values():
            tower.backpropagate(first)
        return StepReport(loss.detach(), {name: value.detach() for name, value in extras.items()})

    def after_update(self) -> None:
        if self.model.logit_scale.requires_grad and self._config.loss.max_scale is not None:
            self.model.logit_scale.data.clamp_(max=math.log(self._config.loss.max_scale))

    def evaluate(self, between_batches: Callable[[], None] = lambda: None) -> dict[str, float]:
        return self._evaluator.scores(between_batches) if self.splits.eval else {}

    def preview(self) -> Preview | None:
        return self._evaluator.preview()

    def describe_model(self, folder: Path) -> None:
        self.encoders.assembly.blueprint.describe(folder)

    def export(self, folder: Path) -> None:
        export_model(self.encoders.assembly, self._config.model, folder)

    def _loss(self, embeddings: Sequence[Tensor], extras: dict[str, Tensor], batch: PairBatch) -> Tensor:
        config, losses = self._config.loss, []
        for dim in config.dims or [None]:
            a, b, negatives = embeddings if dim is None else (normalize(rows[:, :dim]) for rows in embeddings)
            options: dict[str, Any] = {"negatives": negatives, "ids": batch.ids, "negative_ids": batch.negative_ids}
            options |= {**extras, "grad_reduction": "sum"}
            if config.kind == "sigmoid":
                losses.append(sigmoid_contrastive(a, b, **options))
            else:
                losses.append(softmax_contrastive(a, b, symmetric=config.symmetric, **options))
        return sum(losses[1:], losses[0])


def _show_an_example(source: Any, config: Config) -> None:
    """So that a wrong column or format is seen at once."""
    for index in spread(len(source), 10):
        with suppress(BadSample):
            shown: dict[str, Any] = {"text": list(source.texts(index))}
            if config.data.kind == "text":
                shown = {"anchor": source.anchor(index), "positive": shown["text"], "negative": source.negatives(index)}
            log.info("%s training samples, such as %.300s", f"{len(source):,}", ascii(shown))
            return


def _read_share(transform: PairTransform, source: Source, order: Order, process: Process, step: int) -> PairBatch:
    return transform(source, *(share_of(part, process.rank, process.world_size) for part in order.draw(step)))


def _agreed_fingerprint(source: Source, config: Config) -> str:
    """Nodes with different copies of the data would train on a batch that no single process would see."""
    reads = is_main(node_group()) or not config.data.shared
    prints = on_all_ranks(lambda: f"{len(source):,} samples, digest {source.fingerprint()[:16]}" if reads else None)
    settings = gather_objects(f"batch {config.train.batch_size}, seed {config.seed}")
    seen = [f"{own or prints[0]}, {setting}" for own, setting in zip(prints, settings, strict=True)]
    for rank, view in enumerate(seen):
        if view != seen[0]:
            raise IsogradError(f"The ranks disagree on the data. Rank 0 has {seen[0]}; rank {rank} has {view}.")
    return str(prints[0])
