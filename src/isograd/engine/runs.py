"""Read run folders back, to rank, report or skip them."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from isograd.config.building import unescaped
from isograd.config.changes import flatten
from isograd.engine.metrics_file import last_values
from isograd.engine.run_folder import FORMAT_VERSION, RunFolder
from isograd.errors import IsogradError, one_line

MAX_FILE_BYTES = 2**24
_DEFAULT_OBJECTIVES = ("eval/zero_shot_top1", "eval/image_to_text_recall_at_1", "eval/recall_at_1", "eval/loss", "loss")
_MAX_DEPTH = 8
_MAX_VALUES = 10**6


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    settings: dict[str, Any]  # by dotted key
    status: str  # result.json's, or "unfinished"
    metrics: dict[str, Any]  # the last values

    def value(self, metric: str) -> float | None:
        value = self.metrics.get(metric)
        return value if isinstance(value, int | float) and math.isfinite(value) else None

    def objective_name(self) -> str:
        named = self.settings.get("eval.objective")
        return str(named or next((name for name in _DEFAULT_OBJECTIVES if name in self.metrics), "loss"))


def find_runs(root: Path) -> Iterator[RunFolder]:
    """At any depth, without entering a run."""
    folder = RunFolder(root)
    if folder.config.is_file() and (folder.logs.is_dir() or folder.result.is_file()):
        yield folder
        return
    for child in sorted(root.iterdir(), key=lambda path: (len(path.name), path.name)):  # 2 before 10
        if child.is_dir() and not child.is_symlink():
            yield from find_runs(child)


def read_config(folder: RunFolder) -> dict[str, Any]:
    return unescaped(_read_mapping(folder.config, yaml.safe_load))


def read_run(folder: RunFolder) -> Run:
    settings = flatten(read_config(folder))
    if not folder.result.exists():
        return Run(folder, settings, "unfinished", last_values(folder.metrics))
    result = _read_mapping(folder.result, json.loads)
    if result.get("format_version") != FORMAT_VERSION or not isinstance(result.get("metrics"), dict):
        raise IsogradError(f"{folder.result} is not a result of format version {FORMAT_VERSION}.")
    return Run(folder, settings, str(result.get("status")), result["metrics"])


def _read_mapping(file: Path, parse: Any) -> dict[str, Any]:
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is over {MAX_FILE_BYTES:,} bytes")
        if not isinstance(content := parse(file.read_bytes()), dict):
            raise ValueError("it holds no keys")
        _check_size(content)
    except (OSError, ValueError, yaml.YAMLError, RecursionError) as error:
        raise IsogradError(f"{file} cannot be read: {one_line(error)}.") from error
    return content


def _check_size(content: Any) -> None:
    """YAML's aliases can make a small file endless."""
    level = [content]
    for _ in range(_MAX_DEPTH):
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        if sum(map(len, containers)) > _MAX_VALUES:
            break
        if not (level := [child for container in containers for child in container]):
            return
    raise ValueError(f"it is nested over {_MAX_DEPTH} deep, or has over {_MAX_VALUES:,} values")
