"""Find where a key was set, for error messages."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import yaml

from isograd.errors import ConfigError, IsogradError

_MAX_DEPTH = 8  # deeper than any key; also ends an alias that refers to itself


def with_origin(
    error: ConfigError, overrides: Sequence[str], folders: Sequence[Path], config_names: Sequence[str]
) -> IsogradError:
    """`error`, saying where its key was set. `config_names` are the files in use, the strongest first."""
    origin = _origin_of(error.key, overrides, config_files(folders, config_names))
    return IsogradError(f"{error} (Set {origin}.)" if origin else str(error))


def config_files(folders: Sequence[Path], config_names: Sequence[str]) -> Iterator[Path]:
    files = (folder / f"{name.removesuffix('.yaml')}.yaml" for name in config_names for folder in folders)
    return (file for file in files if file.is_file())


def _origin_of(key: str, overrides: Sequence[str], files: Iterable[Path]) -> str | None:
    for override in overrides:
        overridden = override.partition("=")[0].lstrip("+~")
        if overridden == key or overridden.startswith(f"{key}."):
            return "on the command line"
    for file in files:
        for written, line in _keys(yaml.compose(file.read_bytes(), Loader=yaml.SafeLoader)):
            # A group's file leaves out the group's name.
            if key in (written, f"{file.parent.name}.{written}"):
                return f"in {file}, line {line}"
    return None


def _keys(node: yaml.Node | None, prefix: str = "") -> Iterator[tuple[str, int]]:
    if isinstance(node, yaml.MappingNode) and prefix.count(".") < _MAX_DEPTH:
        for name, value in node.value:
            yield f"{prefix}{name.value}", name.start_mark.line + 1
            yield from _keys(value, f"{prefix}{name.value}.")
