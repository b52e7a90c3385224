"""All of a checkpoint that is not a tensor, as JSON, with the checksums of the rest."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from isograd.errors import IsogradError

FORMAT_VERSION = 1
FILE_NAME = "manifest.json"
MAX_BYTES = 2**28


class Damaged(IsogradError):
    """A checkpoint is not as it was written."""


@dataclass(frozen=True)
class Progress:
    """Where a run stands after a step's update, and before that step is evaluated and recorded."""

    step: int
    row: dict[str, Any]  # the step's metrics so far
    evaluates: bool
    skipped_in_a_row: int
    bad_count: int = 0
    first_bad: Sequence[int] = ()


@dataclass(frozen=True)
class Manifest:
    progress: Progress
    total_steps: int
    config: dict[str, Any]
    data: str  # the training data's fingerprint
    optimizer: dict[str, Any]
    events: dict[str, int]  # the sizes of TensorBoard's files
    files: dict[str, str]  # SHA-256, by path within the checkpoint
    micro_batch: int | None = None  # what `auto` has found

    def write(self, folder: Path) -> None:
        content = json.loads(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}))
        (folder / FILE_NAME).write_text(json.dumps(content | {"sha256": _digest(content)}, indent=1), encoding="utf-8")


def read_manifest(folder: Path) -> Manifest:
    file = folder / FILE_NAME
    try:
        if file.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES:,} bytes")
        content = json.loads(file.read_bytes())
        if (version := content["format_version"]) != FORMAT_VERSION and isinstance(version, int):
            raise IsogradError(
                f"{folder} has format version {version}, and this isograd reads {FORMAT_VERSION}. Upgrade isograd."
            )
        if content.pop("sha256") != _digest(content):
            raise Damaged(f"{FILE_NAME} does not match its checksum")
        del content["format_version"]
        return Manifest(**content | {"progress": Progress(**content["progress"])})
    except FileNotFoundError as error:
        raise Damaged(f"{FILE_NAME} is missing") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise Damaged(f"{FILE_NAME} cannot be read ({type(error).__name__}: {error})") from error
    except OSError as error:
        raise IsogradError(f"{file} cannot be read: {error.strerror}.") from error


def checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def verify_files(folder: Path, checksums: dict[str, str]) -> None:
    for name, expected in checksums.items():
        try:
            if not (folder / name).is_file():
                raise Damaged(f"{name} is missing")
            if checksum(folder / name) != expected:
                raise Damaged(f"{name} does not match its checksum")
        except OSError as error:  # no sign of damage: to pass over it would throw steps away
            raise IsogradError(f"{folder / name} cannot be read: {error.strerror}.") from error


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
