"""The model as a task uses it: built without weights, spread over the ranks, and then filled."""

import math
from functools import partial

import torch

from isograd.comm.agreeing import on_all_ranks, on_main
from isograd.config.schema import Config
from isograd.data.loader import Loader
from isograd.data.sources import PairSource
from isograd.errors import ConfigError, IsogradError
from isograd.launch import signals
from isograd.launch.lifetime import serve_starter
from isograd.launch.process import Process
from isograd.models.clip import Blueprint, Fill, build_transform, choose_blueprint, random_clip
from isograd.models.loading import empty_model, fill, load_weights
from isograd.models.towers import ImageTower, TextTower
from isograd.models.weight_files import WeightsInMemory
from isograd.parallel.plan import choose_mesh, parallelize
from isograd.parallel.storage import allocate
from isograd.tasks.contrastive.caching import CachingTower
from isograd.tasks.contrastive.evaluation import Evaluator
from isograd.tasks.precision import choose_autocast


class Encoders:
    """Building it is collective. `source` is what a new tokenizer learns from."""

    def __init__(self, config: Config, process: Process, source: PairSource, saved: Fill | None) -> None:
        device = torch.device(process.device)
        autocast = choose_autocast(config.train.precision, device)
        blueprint = on_main(partial(choose_blueprint, config.model, source))
        self.clip = blueprint.around(empty_model(blueprint.config))
        self.transform = build_transform(self.clip, config)
        self.loader = Loader(
            config.data.workers, device.type == "cuda", config.cluster.start_method, signals.blocked, serve_starter
        )

        # Each tower is spread on its own, since the two need different numbers of passes.
        mesh = choose_mesh(config, device)
        self.image_tower, self.text_tower = (
            CachingTower(
                parallelize(tower, tower.blocks, config, mesh, device), config.train.micro_batch_size, device, autocast
            )
            for tower in (ImageTower(self.clip), TextTower(self.clip))
        )
        self._fill(blueprint, config, saved, device)
        # The scale belongs to neither, and a scalar cannot be sharded. It stays a plain, replicated parameter.
        self.log_scale = self.clip.model.logit_scale
        if config.loss.scale is not None:
            self.log_scale.requires_grad_(False).fill_(math.log(config.loss.scale))
        self.evaluator = Evaluator(
            self.image_tower, self.text_tower, self.transform, self.loader, config.train.batch_size
        )

    def _fill(self, blueprint: Blueprint, config: Config, saved: Fill | None, device: torch.device) -> None:
        model = self.clip.model
        if saved is not None:
            allocate(model, device)
            on_all_ranks(partial(saved, model))
        elif config.model.path is None:
            # Drawn in one place, so that the weights do not depend on the sharding.
            draw = partial(random_clip, blueprint, config.seed)
            fill(model, lambda: WeightsInMemory(draw().state_dict()), "The new model", stream=True, device=device)
        else:
            try:
                load_weights(model, config.model.path, stream=config.model.loading == "stream", device=device)
            except IsogradError as error:
                raise ConfigError("model.path", f"model.path: {error}") from error
            if narrow := [name for name, weight in model.named_parameters() if weight.dtype != torch.float32]:
                raise ConfigError(
                    "model.path", f"model.path has float8 weights, such as {narrow[0]}. They cannot train."
                )
