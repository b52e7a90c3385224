"""Hold each setting to the bounds that the schema gives it."""

import math
import operator
from collections.abc import Mapping
from typing import Any

from isograd.config.schema import settings
from isograd.errors import ConfigError

_COMPARISONS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}


def check_bounds(section: Any) -> None:
    for key, value, definition in settings(section):
        if value is not None:
            _check_value(key, value, definition.metadata)


def _check_value(key: str, value: Any, bounds: Mapping[str, Any]) -> None:
    if value == "" and not bounds.get("may_be_empty"):
        raise ConfigError(key, f"{key} is empty. Give it a value.")
    if "word" in bounds and isinstance(value, str):
        if value != bounds["word"]:
            raise ConfigError(key, f"{key}={value} must be a whole number, or {bounds['word']}.")
        return
    if "choices" in bounds and not set(value if isinstance(value, tuple) else [value]) <= set(bounds["choices"]):
        raise ConfigError(key, f"{key}={value} is unknown. Use one of {', '.join(bounds['choices'])}.")
    if "length" in bounds and len(value) != bounds["length"]:
        raise ConfigError(key, f"{key}={list(value)} must hold {bounds['length']} numbers.")
    for number in value if isinstance(value, tuple) else [value]:
        if isinstance(number, float) and not math.isfinite(number):
            raise ConfigError(key, f"{key}={value} must be finite.")
        for name, holds in _COMPARISONS.items():
            if name in bounds and not holds(number, bounds[name]):
                raise ConfigError(key, f"{key}={value} must be {name.replace('_', ' ')} {bounds[name]}.")
