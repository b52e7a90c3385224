"""What the contrastive models have in common."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from isograd.config.schema import Config
from isograd.data.captions import TextSettings
from isograd.models.blueprint import Blueprint
from isograd.models.new_weights import idle_pooler
from isograd.models.towers import ImageTower, TextTower, Tower

SIGMOID_BIAS = -10.0  # where SigLIP starts
_TEXT_SCALE = 20.0  # where a text encoder's learned scale starts


@dataclass(kw_only=True)
class EncoderBlueprint(Blueprint):
    """The model has `text_model` and maybe `vision_model`, each maybe with a projection, as transformers' CLIP has."""

    tokenizer: Any
    text: TextSettings
    image_processor: Any = None
    image_side: int | None = None
    text_pooling: str = "pooler"
    vision_pooling: str = "pooler"
    padding_is_checked: bool = False  # whether the model must show that padding does not affect it

    def __post_init__(self) -> None:
        self.tokenizer.padding_side = self.tokenizer.truncation_side = "right"
        # So that the export, too, takes a text that spells a special token as text.
        self.tokenizer.split_special_tokens = self.tokenizer.init_kwargs["split_special_tokens"] = True

    def towers(self, model: Any) -> dict[str, Tower]:
        text: dict[str, Tower] = {"text": TextTower(model, self.text_pooling)}
        if self.image_processor is None:
            return text
        return {"vision": ImageTower(model, self.vision_pooling, self.image_processor), **text}

    def new_weights(self, model: Any, seed: int, frozen: tuple[str, ...]) -> dict[str, Tensor]:
        """Values for parameters that the pretrained files need not have."""
        return {}

    def complete(self, model: Any, config: Config) -> dict[str, Tensor]:
        new = self.new_weights(model, config.seed, config.model.freeze)
        starts = {"logit_scale": math.log(_TEXT_SCALE)}
        if config.loss.kind == "sigmoid":
            starts["logit_bias"] = SIGMOID_BIAS
        for name, start in starts.items():
            if not hasattr(model, name):
                model.register_parameter(name, nn.Parameter(torch.empty((), device="meta")))
                new[name] = torch.tensor(start)
        return new

    def trained_blocks(self, model: Any, frozen: tuple[str, ...]) -> list[nn.Module]:
        return [block for side, tower in self.towers(model).items() if side not in frozen for block in tower.blocks]

    def freeze(self, model: Any, config: Config) -> None:
        if config.model.vision_path:  # projections that joined two encoders have nothing pretrained to keep
            for name in ("visual_projection.weight", "text_projection.weight"):
                model.get_parameter(name).requires_grad_(True)
        for side, tower in self.towers(model).items():
            if side in config.model.freeze:
                tower.requires_grad_(False)
            for name in idle_pooler(model, f"{side}_model") if tower.pooling != "pooler" else ():
                model.get_parameter(name).requires_grad_(False)
            tower.train()
        model.logit_scale.requires_grad_(config.loss.scale is None)
        if hasattr(model, "logit_bias"):
            model.logit_bias.requires_grad_(config.loss.kind == "sigmoid" and config.loss.bias is None)
