"""From a blueprint to the model that is trained: first without weights, and once it is sharded, with them."""

import logging
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from isograd.comm.agreeing import on_all_ranks, on_main
from isograd.config.schema import Config
from isograd.errors import ConfigError, IsogradError
from isograd.models.blueprint import Blueprint, Pretrained, Saved
from isograd.models.loading import fill, without_weights
from isograd.models.lora import import_peft, is_adapter, peft_config
from isograd.models.new_weights import drawn_like
from isograd.models.towers import BATCH_NORMS
from isograd.models.weight_files import WeightFiles, WeightsInMemory, find_weight_files
from isograd.parallel.storage import allocate, own_part

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assembly:
    blueprint: Blueprint
    model: Any
    new_weights: dict[str, Tensor]  # for parameters that no file need have


def assemble(blueprint: Blueprint, config: Config) -> Assembly:
    """With the loss's scale and bias, adapters and freezing, but with no memory yet."""
    model = without_weights(blueprint.build)
    new = blueprint.complete(model, config)
    if config.model.lora.rank:
        transformer, blocks = blueprint.transformer(model), blueprint.trained_blocks(model, config.model.freeze)
        adapters = peft_config(config.model, transformer, blocks)
        import_peft().inject_adapter_in_model(adapters, transformer, low_cpu_mem_usage=True)
        for name, parameter in model.named_parameters():
            if is_adapter(name):
                new[name] = (
                    drawn_like(parameter, config.seed, name) if "lora_A" in name else torch.zeros(parameter.shape)
                )
            parameter.requires_grad_(is_adapter(name))
    blueprint.freeze(model.train(), config)
    return Assembly(blueprint, model, new)


@torch.no_grad()
def fill_weights(assembly: Assembly, config: Config, saved: Saved | None, device: torch.device) -> None:
    """Collective."""
    model, blueprint, optional = assembly.model, assembly.blueprint, frozenset(assembly.new_weights)
    allocate(model, device)
    for name, parameter in model.named_parameters():
        if name in optional:
            own, box = own_part(parameter)
            own.copy_(assembly.new_weights[name][box])
    if saved and saved.fill:
        on_all_ranks(partial(saved.fill, model, optional))
    elif blueprint.pretrained:
        for part in blueprint.pretrained:
            _load(model, part, optional, config.model.loading == "stream", device)
    else:
        # Drawn in one place, so that the weights do not depend on the sharding.
        fill(model, partial(_draw, blueprint, config.seed), "The new model", True, device, optional=optional)
    if config.loss.scale is not None:
        model.logit_scale.fill_(math.log(config.loss.scale))
    if config.loss.bias is not None:
        model.logit_bias.fill_(config.loss.bias)
    _check_batch_norms(model)


def _draw(blueprint: Blueprint, seed: int) -> WeightsInMemory:
    torch.manual_seed(seed)
    return WeightsInMemory(blueprint.build().state_dict())


def _load(model: Any, part: Pretrained, optional: frozenset[str], stream: bool, device: torch.device) -> None:
    module, prefix = model.get_submodule(part.module), f"{part.module}." if part.module else ""
    optional = frozenset(name.removeprefix(prefix) for name in optional if name.startswith(prefix))
    try:
        files = on_main(partial(find_weight_files, part.path, part.subfolder))
        fill(module, partial(WeightFiles, files), part.path, stream, device, None, optional, part.may_have_heads)
    except IsogradError as error:
        raise ConfigError(part.key, f"{part.key}: {error}") from error
    if narrow := [name for name, weight in module.named_parameters() if weight.dtype != torch.float32]:
        raise ConfigError(part.key, f"{part.key} has float8 weights, such as {narrow[0]}. They cannot be trained.")


def _check_batch_norms(model: nn.Module) -> None:
    norms = {name: module for name, module in model.named_modules() if isinstance(module, BATCH_NORMS)}
    for name, norm in norms.items():
        if (
            norm.running_mean is None
            or norm.running_var is None
            or ((norm.running_mean == 0) & (norm.running_var == 1)).all()
        ):
            raise IsogradError(
                f"{name} is a BatchNorm with no trained statistics. Those of a batch would depend on the layout, "
                "so use a pretrained encoder, or one with another norm."
            )
    if norms:
        log.info(
            "The statistics of %d BatchNorm layers are frozen, as a batch's would depend on the layout.", len(norms)
        )
