"""The contrastive task: one code path for the gradient of a global batch, in any layout."""

import logging
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch.distributed as dist
from torch import nn

from isograd.comm import gather_objects, is_main, node_group
from isograd.comm.agreeing import on_all_ranks
from isograd.config.schema import Config
from isograd.data.batches import PairBatch, PairTransform
from isograd.data.order import Order, share_of
from isograd.data.randomness import derive_key
from isograd.data.sharing import open_splits_on_node
from isograd.data.sources import PairSource
from isograd.errors import IsogradError
from isograd.launch.process import Process
from isograd.losses import softmax_contrastive
from isograd.models.clip import Fill
from isograd.models.export import describe_clip, export_clip
from isograd.tasks.contrastive.encoders import Encoders
from isograd.tasks.contrastive.evaluation import score_names
from isograd.tasks.interface import Preview, StepReport

log = logging.getLogger(__name__)


class ContrastiveTask:
    """Implements `Task`. Building it is collective."""

    extra_names = ("scale",)

    def __init__(self, config: Config, process: Process, saved: Fill | None = None) -> None:
        self._config = config
        self._process = process
        self._splits = open_splits_on_node(config.data)
        self._order = Order(len(self._splits.train), config.train.batch_size, config.seed)
        self.data_fingerprint = _agreed_fingerprint(self._splits.train, config)
        self.score_names = score_names(self._splits.eval) if self._splits.eval else []
        if not self._splits.eval:
            log.info("There is no evaluation data, so evaluation is skipped. Set data.eval_path to have it.")

        self._encoders = Encoders(config, process, self._splits.train, saved)
        self.model = self._encoders.clip.model
        self.image_tower, self.text_tower = self._encoders.image_tower, self._encoders.text_tower
        self._log_scale = self._encoders.log_scale

    @property
    def steps_per_epoch(self) -> int:
        return self._order.steps_per_epoch

    def named_parameters(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def batches(self, steps: range) -> Iterator[PairBatch]:
        make = partial(_read_share, self._encoders.transform, self._splits.train, self._order, self._process)
        return self._encoders.loader.prefetch(make, steps)

    def accumulate_gradient(self, batch: PairBatch, step: int) -> StepReport:
        images = self.image_tower.first_pass(batch.images, derive_key(self._config.seed, "image", step))
        texts = self.text_tower.first_pass(batch.texts, derive_key(self._config.seed, "text", step))
        scale = self._log_scale.exp()
        loss = softmax_contrastive(
            batch.images.per_sample(images.embeddings),
            batch.texts.per_sample(texts.embeddings),
            scale,
            symmetric=self._config.loss.symmetric,
            grad_reduction="sum",
        )
        # This stops at the embeddings, so the loss's collectives and the towers' come in one order on all ranks.
        loss.backward()
        if self._log_scale.requires_grad and self._process.world_size > 1:
            dist.all_reduce(self._log_scale.grad)
        self.image_tower.backpropagate(images)
        self.text_tower.backpropagate(texts)
        return StepReport(loss.detach(), self._order.batch_size, {"scale": scale.detach()})

    def after_update(self) -> None:
        if self._log_scale.requires_grad and self._config.loss.max_scale is not None:
            self._log_scale.data.clamp_(max=math.log(self._config.loss.max_scale))

    def evaluate(self) -> dict[str, float]:
        return self._encoders.evaluator.scores(self._splits.eval) if self._splits.eval else {}

    def preview(self) -> Preview:
        return self._encoders.evaluator.preview(self._splits.eval or self._splits.train)

    def describe_model(self, folder: Path) -> None:
        describe_clip(self._encoders.clip, folder)

    def export(self, folder: Path) -> None:
        export_clip(self._encoders.clip, folder, self._config.model.dtype)


def _read_share(transform: PairTransform, source: PairSource, order: Order, process: Process, step: int) -> PairBatch:
    samples = share_of(order.samples(step), process.rank, process.world_size)
    return transform(source, samples, order.epoch(step))


def _agreed_fingerprint(source: PairSource, config: Config) -> str:
    """Nodes with different copies of the data would train on a batch that no single process would see."""
    reads = is_main(node_group()) or not config.data.shared
    prints = on_all_ranks(lambda: f"{len(source):,} samples, digest {source.fingerprint()[:16]}" if reads else None)
    settings = gather_objects(f"batch {config.train.batch_size}, seed {config.seed}")
    seen = [f"{own or prints[0]}, {setting}" for own, setting in zip(prints, settings, strict=True)]
    for rank, view in enumerate(seen):
        if view != seen[0]:
            raise IsogradError(f"The ranks disagree on the data. Rank 0 has {seen[0]}; rank {rank} has {view}.")
    return str(prints[0])
