"""Call a reader, and check what it returns."""

from contextlib import suppress

from isograd.config.schema import DataConfig
from isograd.config.targets import resolve_target
from isograd.data.sources import BadSample, PairSource, RolloutSource, Source, Splits, TextPairSource, spread
from isograd.errors import ConfigError, IsogradError


def open_splits(config: DataConfig) -> Splits:
    splits = resolve_target("data", config._target_, config.args)(config, **config.args)
    kind = {"text": TextPairSource, "image_text": PairSource, "chat": RolloutSource}[config.kind]
    if not isinstance(splits, Splits) or not all(isinstance(part, kind) for part in splits if part is not None):
        raise ConfigError(
            "data._target_",
            f"data._target_={config._target_} must return isograd.data.Splits, "
            f"and under data.kind={config.kind} each must be a {kind.__name__}.",
        )
    if splits.eval and splits.eval.class_prompts:
        _check_classes(splits.eval)
    return splits


def _check_classes(source: Source) -> None:
    """Now, because evaluation may come only after all the training."""
    if any(isinstance(prompts, str) or not prompts for prompts in source.class_prompts):
        raise IsogradError("The reader's class_prompts must hold a list of one or more captions for each class.")
    classes = len(source.class_prompts)
    for index in spread(len(source), 10_000):
        with suppress(BadSample):
            if not 0 <= (label := source.label(index)) < classes:
                raise IsogradError(
                    f"The reader labels evaluation sample {index} as {label}, but has {classes} classes."
                )


def refuse_paths(config: DataConfig, dataset: str, *keys: str) -> None:
    """A built-in dataset must not let the user believe that it reads their files."""
    for key in (*keys, "mix"):
        if getattr(config, key):
            raise ConfigError(
                f"data.{key}", f"data.{key} is set, but {dataset} does not read it. Use data=files for your own."
            )
