"""Resolve the `_target_` of a section to the user's class or function."""

import inspect
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from isograd.errors import ConfigError


def resolve_target(section: str, name: str, options: dict[str, Any]) -> Callable[..., Any]:
    """Import `name`, and check that it takes one positional argument and `options`."""
    key = f"{section}._target_"
    search_working_directory()
    try:
        target = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(key, f"{key}={name} cannot be imported: {error}.") from error
    try:
        inspect.signature(target).bind(None, **options)
    except TypeError as error:
        raise ConfigError(key, f"{key}={name} does not fit the settings of {section}: {error}.") from error
    return target


def search_working_directory() -> None:
    """A script finds the user's modules beside it. An installed command would not."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
