"""transformers' CLIP, from a config or from `model.path`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoImageProcessor, AutoTokenizer, CLIPConfig, CLIPModel

from isograd.config.checks import caption_limit
from isograd.config.schema import Config, ModelConfig, TowerConfig
from isograd.data.batches import PairTransform
from isograd.data.captions import CaptionTransform
from isograd.data.sources import PairSource, spread
from isograd.data.transforms import ImageTransform
from isograd.errors import ConfigError, one_line
from isograd.models.tokenizer import learn_tokenizer

CAPTIONS_FOR_TOKENIZER = 100_000

_LEGACY_EOS = 2  # a config with this id pools at each row's highest token instead


Fill = Callable[[Any], None]
"""Gives a model, or this rank's part of one, its weights. Not collective."""


@dataclass(frozen=True)
class Clip:
    model: Any  # a CLIPModel
    tokenizer: Any
    image_processor: Any


@dataclass(frozen=True)
class Blueprint:
    """All of a CLIP but its weights."""

    config: Any
    tokenizer: Any
    image_processor: Any

    def around(self, model: Any) -> Clip:
        transformers.logging.disable_progress_bar()
        self.tokenizer.padding_side = self.tokenizer.truncation_side = "right"
        return Clip(model.train(), self.tokenizer, self.image_processor)


def choose_blueprint(config: ModelConfig, source: PairSource) -> Blueprint:
    return read_blueprint(config.path, config.dropout) if config.path else _new_blueprint(config, source)


def random_clip(blueprint: Blueprint, seed: int) -> Any:
    torch.manual_seed(seed)
    return CLIPModel(blueprint.config)


def build_clip(config: Config, source: PairSource, saved: Fill | None = None) -> Clip:
    """The whole model on the CPU, as transformers builds or loads it. Training never holds it so."""
    transformers.logging.disable_progress_bar()
    blueprint = choose_blueprint(config.model, source)
    if config.model.path and saved is None:
        model = CLIPModel.from_pretrained(config.model.path, config=blueprint.config, dtype=torch.float32)
    else:
        model = random_clip(blueprint, config.seed)
    if saved is not None:
        saved(model)
    if config.loss.scale is not None:
        model.logit_scale.requires_grad_(False).fill_(math.log(config.loss.scale))
    return blueprint.around(model)


def build_transform(clip: Clip, config: Config) -> PairTransform:
    text, vision = clip.model.config.text_config, clip.model.config.vision_config
    max_length = caption_limit(config.data, text.max_position_embeddings)
    return PairTransform(
        ImageTransform(clip.image_processor, vision.image_size, config.data, config.seed),
        CaptionTransform(clip.tokenizer, max_length, _ignores_padding(clip)),
        text_has_dropout=text.attention_dropout > 0,
    )


def _new_blueprint(config: ModelConfig, source: PairSource) -> Blueprint:
    arch = config.arch
    captions = (source.caption(index) for index in spread(len(source), CAPTIONS_FOR_TOKENIZER))
    tokenizer = learn_tokenizer(captions, arch.vocab_size, arch.context_length)

    def tower(shape: TowerConfig) -> dict[str, Any]:
        return {
            "hidden_size": shape.width,
            "num_hidden_layers": shape.layers,
            "num_attention_heads": shape.heads,
            "intermediate_size": shape.mlp_width,
            "hidden_act": "gelu",
            "attention_dropout": config.dropout or 0.0,
            "projection_dim": arch.embed_dim,
        }

    text = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    text |= {"vocab_size": len(tokenizer), "max_position_embeddings": arch.context_length}
    vision = {"image_size": arch.image_size, "patch_size": arch.patch_size}
    model_config = CLIPConfig(
        text_config=tower(arch.text) | text, vision_config=tower(arch.vision) | vision, projection_dim=arch.embed_dim
    )
    image_processor = transformers.CLIPImageProcessor(
        size={"shortest_edge": arch.image_size}, crop_size={"height": arch.image_size, "width": arch.image_size}
    )
    return Blueprint(model_config, tokenizer, image_processor)


def read_blueprint(path: str, dropout: float | None) -> Blueprint:
    def refusal(reason: str) -> ConfigError:
        return ConfigError("model.path", f"model.path={path} {reason}")

    try:
        model_config = AutoConfig.from_pretrained(path, trust_remote_code=False)
        if model_config.model_type != "clip":
            raise refusal(f"is a {model_config.model_type} model. Only transformers' CLIP can be trained.")
        if dropout is not None:
            model_config.text_config.attention_dropout = model_config.vision_config.attention_dropout = dropout
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
        image_processor = AutoImageProcessor.from_pretrained(path, trust_remote_code=False)
    except ConfigError:
        raise
    except Exception as error:  # the Hub, JSON, safetensors and tokenizers each raise their own kinds
        raise refusal(f"cannot be loaded: {one_line(error)}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise refusal("has no tokenizer files. Save the model's processor into it.")
    if len(tokenizer) > (rows := model_config.text_config.vocab_size):
        raise refusal(f"has a tokenizer of {len(tokenizer)} tokens, but the model embeds only {rows}.")
    if tokenizer.pad_token_id is None:
        raise refusal("has a tokenizer with no pad token. Set one and save it again.")
    return Blueprint(model_config, tokenizer, image_processor)


def _ignores_padding(clip: Clip) -> bool:
    """Attention is causal, so padding matters only if the pooled position can lie in it."""
    always_present = clip.tokenizer("")["input_ids"]
    pad, eos = clip.tokenizer.pad_token_id, clip.model.config.text_config.eos_token_id
    if eos == _LEGACY_EOS:
        return pad <= max(always_present, default=0)
    if eos not in (*always_present, pad):
        raise ConfigError(
            "model.path",
            f"The model reads a caption at token {eos}, which its tokenizer never adds, so all captions would "
            "look alike. Correct text_config.eos_token_id in its config.json.",
        )
    return eos in always_present
