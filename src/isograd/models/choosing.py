"""Which kind of model a config means."""

import transformers

from isograd.config.schema import Config
from isograd.data.sources import Source
from isograd.errors import ConfigError, IsogradError
from isograd.models import clip, paired
from isograd.models.blueprint import Blueprint, Saved, loading, read_config
from isograd.models.text_encoder import read_text_encoder


def choose_blueprint(config: Config, source: Source | None, saved: Saved | None) -> Blueprint:
    """`source` is what a new model's tokenizer learns from."""
    transformers.logging.disable_progress_bar()
    if (path := saved.path if saved else config.model.path) is None:
        assert source is not None
        return paired.new_paired(config) if config.model.vision_path else clip.new_clip(config, source)
    with loading("model.path", path):
        if config.data.kind == "text":
            return read_text_encoder(config, path)
        stored = read_config(path, config.model.dropout)
        if stored.model_type not in (*clip.FAMILIES, *paired.MODEL_TYPES):
            raise IsogradError(
                f"This is a {stored.model_type} model, and no CLIP or SigLIP. Train a text encoder with "
                "+experiment=embed, or pair two encoders with model.vision_path and model.text_path."
            )
        if config.model.pooling not in (None, getattr(stored, "text_pooling", "pooler")):
            raise ConfigError("model.pooling", f"{path} has a pooling of its own. Set model.pooling=null.")
        return (clip.read_clip if stored.model_type in clip.FAMILIES else paired.read_paired)(config, path, stored)
