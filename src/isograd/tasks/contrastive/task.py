"""The contrastive task: one code path for the gradient of a global batch, in any layout."""

import logging
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from isograd.comm import gather_objects
from isograd.config.schema import Config
from isograd.data.batches import PairBatch, PairTransform
from isograd.data.loader import Loader
from isograd.data.order import Order, share_of
from isograd.data.randomness import derive_key
from isograd.data.sharing import open_splits_on_node
from isograd.data.sources import PairSource, spread
from isograd.errors import IsogradError
from isograd.launch.lifetime import die_with_starter
from isograd.launch.process import Process
from isograd.losses import softmax_contrastive
from isograd.models.clip import build_clip, build_transform
from isograd.models.export import export_clip
from isograd.models.towers import ImageTower, TextTower
from isograd.parallel.plan import choose_mesh, parallelize
from isograd.tasks.contrastive.caching import CachingTower
from isograd.tasks.contrastive.evaluation import Evaluator
from isograd.tasks.interface import Preview, StepReport
from isograd.tasks.precision import choose_autocast

log = logging.getLogger(__name__)


class ContrastiveTask:
    """Implements `Task`. Building it is collective."""

    def __init__(self, config: Config, process: Process) -> None:
        self._config = config
        self._process = process
        self._splits = open_splits_on_node(config.data)
        self._order = Order(len(self._splits.train), config.train.batch_size, config.seed)
        _require_one_order(self._order, self._splits.train)
        if not self._splits.eval:
            log.info("There is no evaluation data, so evaluation is skipped. Set data.eval_path to have it.")

        device = torch.device(process.device)
        autocast = choose_autocast(config.train.precision, device)
        self._clip = build_clip(config, self._splits.train)
        self._transform = build_transform(self._clip, config)
        self._loader = Loader(config.data.workers, device.type == "cuda", config.cluster.start_method, die_with_starter)

        # Each tower is spread on its own, since the two need different numbers of passes.
        mesh = choose_mesh(config, device)
        self.image_tower, self.text_tower = (
            CachingTower(
                parallelize(tower, tower.blocks, config, mesh, device), config.train.micro_batch_size, device, autocast
            )
            for tower in (ImageTower(self._clip), TextTower(self._clip))
        )
        # The scale belongs to neither, and a scalar cannot be sharded. It stays a plain, replicated parameter.
        self._log_scale = self._clip.model.logit_scale
        self._log_scale.data = self._log_scale.data.to(device)
        self._evaluator = Evaluator(
            self.image_tower, self.text_tower, self._transform, self._loader, config.train.batch_size
        )

    @property
    def steps_per_epoch(self) -> int:
        return self._order.steps_per_epoch

    def named_parameters(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self._clip.model.named_parameters() if p.requires_grad}

    def batches(self, steps: range) -> Iterator[PairBatch]:
        make = partial(_read_share, self._transform, self._splits.train, self._order, self._process)
        return self._loader.prefetch(make, steps)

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
        return self._evaluator.scores(self._splits.eval) if self._splits.eval else {}

    def preview(self) -> Preview:
        return self._evaluator.preview(self._splits.eval or self._splits.train)

    def export(self, folder: Path) -> None:
        export_clip(self._clip, folder, self._config.model.dtype)


def _read_share(transform: PairTransform, source: PairSource, order: Order, process: Process, step: int) -> PairBatch:
    samples = share_of(order.samples(step), process.rank, process.world_size)
    return transform(source, samples, order.epoch(step))


def _require_one_order(order: Order, source: PairSource) -> None:
    """Nodes with different copies of the data would train on a batch that no single process would see."""
    captions = derive_key(*(source.caption(index) for index in spread(len(source), 1000)))
    seen = gather_objects(f"{order.size} samples, captions {captions:x}, batch {order.batch_size}, seed {order.seed}")
    for rank, view in enumerate(seen):
        if view != seen[0]:
            raise IsogradError(f"The ranks disagree on the data. Rank 0 has {seen[0]}; rank {rank} has {view}.")
