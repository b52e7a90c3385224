"""Change a model's config by key, and refuse a key that it does not have."""

import copy
import difflib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from isograd.errors import ConfigError, one_line


def overridden(config: Any, overrides: Mapping[str, Any]) -> Any:
    """Built anew, so that the values that a config derives from others, and its own checks, follow."""
    if not overrides:
        return config
    values = config.to_dict()
    _apply(config, values, overrides, "model.overrides")
    with _fitting():
        return type(config).from_dict(values)


def new_config(keys: Mapping[str, Any]) -> Any:
    """Of the architecture that the key `model_type` names."""
    given = copy.deepcopy(dict(keys))
    if (kind := str(given.pop("model_type"))) not in CONFIG_MAPPING:
        raise ConfigError(
            "model.overrides.model_type", f"model.overrides.model_type={kind} is unknown to transformers."
        )
    default = CONFIG_MAPPING[kind]()
    # Attention layers read `head_dim` where a config has it, whether or not its class declares it.
    _apply(default, default.to_dict(), {k: v for k, v in given.items() if k != "head_dim"}, "model.overrides")
    with _fitting():
        return type(default)(**given)


@contextmanager
def _fitting() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each config class validates in its own way
        raise ConfigError("model.overrides", f"model.overrides does not fit the model: {one_line(error)}") from error


def _apply(config: Any, values: dict[str, Any], overrides: Mapping[str, Any], prefix: str) -> None:
    for given, value in overrides.items():
        name, dot, rest = str(given).partition(".")
        value, key, name = {rest: value} if dot else value, f"{prefix}.{name}", config.attribute_map.get(name, name)
        if name not in values and not hasattr(type(config), name):
            inner = [f"{part}.{name}" for part in values if hasattr(getattr(config, part, None), name)]
            close = inner or difflib.get_close_matches(name, [*values, *config.attribute_map], n=1)
            advice = f" Did you mean {prefix}.{close[-1]}?" if close else ""
            raise ConfigError(key, f"{key} is not in the config of {config.model_type}.{advice}")
        own = getattr(config, name)
        if isinstance(own, PreTrainedConfig) and isinstance(value, Mapping):
            _apply(own, values[name], value, key)
        else:
            values[name] = own | dict(value) if isinstance(own, dict) and isinstance(value, Mapping) else value
