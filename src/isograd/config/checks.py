"""Refuse values out of bounds, and combinations that cannot work."""

import math
import operator
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from isograd.config.schema import FILES_READER, ClusterConfig, Config, DataConfig, ModelConfig, OptimConfig, settings
from isograd.errors import ConfigError

_COMPARISONS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}
_FOREIGN_OPTIONS = {"torch.optim.AdamW": ("momentum",), "torch.optim.SGD": ("betas", "eps")}


def check(config: Config) -> None:
    """Everything that can be known before data or a model is opened."""
    check_bounds(config)
    _check_cluster(config.cluster)
    if config.train.steps is None and config.train.epochs is None:
        raise ConfigError("train.epochs", "train.steps and train.epochs are both null. Set one of them.")
    if config.parallelism.shard_size is not None and config.parallelism.strategy != "hsdp":
        raise ConfigError(
            "parallelism.shard_size",
            f"parallelism.shard_size has no meaning under {config.parallelism.strategy}. Use parallelism=hsdp.",
        )
    _check_optimizer(config.optim)
    _check_allowed_changes(config.checkpoint.allow_changes)
    resumes = any(Path(config.run_dir).glob("checkpoints/step-*"))
    _check_model(config.model, from_elsewhere=resumes or config.checkpoint.init_from is not None)
    if config.model.path is None and config.checkpoint.init_from is None:
        caption_limit(config.data, config.model.arch.context_length)
    if config.data._target_ == FILES_READER:
        _check_files(config.data)


def check_bounds(section: Any) -> None:
    for key, value, definition in settings(section):
        if value is not None:
            _check_value(key, value, definition.metadata)


def shard_size(config: Config, world_size: int, local_size: int) -> int:
    """How many ranks share one copy of the weights."""
    parallelism = config.parallelism
    size = {"ddp": 1, "fsdp": world_size, "hsdp": parallelism.shard_size or local_size}[parallelism.strategy]
    if world_size % size:
        divisors = ", ".join(str(n) for n in range(1, world_size + 1) if world_size % n == 0)
        raise ConfigError(
            "parallelism.shard_size",
            f"parallelism.shard_size={size} does not divide the {world_size} ranks. Use one of {divisors}.",
        )
    return size


def caption_limit(data: DataConfig, model_limit: int) -> int:
    """How many tokens of a caption are kept."""
    if data.max_length is not None and data.max_length > model_limit:
        raise ConfigError(
            "data.max_length",
            f"data.max_length={data.max_length} is over the model's {model_limit} positions. Lower it.",
        )
    return data.max_length or model_limit


def _check_value(key: str, value: Any, bounds: Mapping[str, Any]) -> None:
    if value == "":
        raise ConfigError(key, f"{key} is empty. Give it a value.")
    if "choices" in bounds and value not in bounds["choices"]:
        raise ConfigError(key, f"{key}={value} is unknown. Use one of {', '.join(bounds['choices'])}.")
    if "length" in bounds and len(value) != bounds["length"]:
        raise ConfigError(key, f"{key}={list(value)} must hold {bounds['length']} numbers.")
    for number in value if isinstance(value, tuple) else [value]:
        if isinstance(number, float) and not math.isfinite(number):
            raise ConfigError(key, f"{key}={value} must be finite.")
        for name, holds in _COMPARISONS.items():
            if name in bounds and not holds(number, bounds[name]):
                raise ConfigError(key, f"{key}={value} must be {name.replace('_', ' ')} {bounds[name]}.")


def _check_cluster(cluster: ClusterConfig) -> None:
    for name, value in cluster.sbatch.items():
        if not f"{name}{value}".isprintable() or value is False or not isinstance(value, str | int | float):
            raise ConfigError(f"cluster.sbatch.{name}", f"cluster.sbatch.{name} must be true, or one line of text.")
    for key, value, definition in settings(cluster, "cluster."):
        default = getattr(ClusterConfig(), definition.name)
        if cluster.kind != "slurm" and definition.metadata.get("slurm") and value != default:
            raise ConfigError(key, f"{key} is set, but this run would stay on this machine. Add cluster=slurm.")
        if isinstance(value, str) and not value.isprintable():
            raise ConfigError(key, f"{key}={value!r} must be one line of text.")
    if cluster.kind == "slurm" and cluster.device != "cpu" and 0 < cluster.gpus_per_node < cluster.nproc:
        raise ConfigError(
            "cluster.gpus_per_node",
            f"cluster.gpus_per_node={cluster.gpus_per_node} is too few for {cluster.nproc} ranks per node.",
        )


def _check_optimizer(optim: OptimConfig) -> None:
    for option in optim.args:
        if hasattr(optim, option):
            raise ConfigError(f"optim.args.{option}", f"optim.args.{option} has a key of its own. Set optim.{option}.")
    for option in _FOREIGN_OPTIONS.get(optim._target_, ()):
        if getattr(optim, option) is not None:
            raise ConfigError(
                f"optim.{option}", f"{optim._target_} has no {option}. Set optim.{option}=null, or change optim."
            )


def _check_allowed_changes(allowed: tuple[str, ...]) -> None:
    keys = [f"{key}." for key, _, _ in settings(Config())]
    for name in allowed:
        if not any(key.startswith(f"{name}.") or (key.endswith(".args.") and name.startswith(key)) for key in keys):
            raise ConfigError("checkpoint.allow_changes", f"checkpoint.allow_changes lists {name}, which is no key.")


def _check_model(model: ModelConfig, from_elsewhere: bool) -> None:
    arch = model.arch
    if model.path is not None:
        needed_here = model.loading == "slices" and not from_elsewhere
        if needed_here and model.path.startswith(("/", ".")) and not Path(model.path).is_dir():
            raise ConfigError("model.path", f"model.path={model.path} is not a folder.")
        return
    for name, tower in (("vision", arch.vision), ("text", arch.text)):
        if tower.width % tower.heads:
            key = f"model.arch.{name}.heads"
            raise ConfigError(key, f"{key}={tower.heads} does not divide the tower's width of {tower.width}.")
    if arch.image_size % arch.patch_size:
        raise ConfigError(
            "model.arch.patch_size",
            f"model.arch.patch_size={arch.patch_size} does not divide the image size of {arch.image_size}.",
        )


def _check_files(data: DataConfig) -> None:
    if data.path is None:
        raise ConfigError(
            "data.path",
            "data.path is not set. Point it at a CSV of images and captions, or try +experiment=clip_digits.",
        )
    for key, path in (("data.eval_path", data.eval_path), ("data.path", data.path)):
        if path is not None and not Path(path).exists():
            raise ConfigError(key, f"{key}={path} does not exist.")
