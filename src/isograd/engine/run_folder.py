"""The files of a run. The launcher uses this too, so it imports no torch."""

import json
import logging
import math
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from isograd.errors import ConfigError, IsogradError

FORMAT_VERSION = 1

log = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(root)
        self.config = self.root / "config.yaml"
        self.metrics = self.root / "metrics.jsonl"
        self.result = self.root / "result.json"
        self.tensorboard = self.root / "tensorboard"
        self.export = self.root / "export"
        self.logs = self.root / "logs"
        self._facts = self.logs / "start.json"

    def in_use(self) -> Path | None:
        """A file that a new run would destroy. An attempt that ended before its first step leaves none."""
        kept = [self.export] if self._facts.exists() else [self.export, self.config, self.result]
        if self.metrics.is_file() and self.metrics.stat().st_size > 0:
            return self.metrics
        return next((file for file in kept if file.exists()), None)

    def require_unused(self) -> None:
        if file := self.in_use():
            raise ConfigError("run_dir", f"run_dir={self.root} already holds {file.name}. Choose a new folder.")

    def create(self) -> None:
        try:
            self.logs.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError("run_dir", f"run_dir={self.root} cannot be created: {error.strerror}.") from error

    def start(self, config_yaml: str, facts: Mapping[str, Any]) -> None:
        """`facts` go into the result, whichever process lives to write it."""
        self.result.unlink(missing_ok=True)
        _write_whole(self._facts, json.dumps(facts))
        _write_whole(self.config, config_yaml)

    def finish(self, status: str, error: str | None = None, overwrite: bool = True) -> None:
        """Write result.json, if the run got as far as starting."""
        if not self._facts.exists() or (self.result.exists() and not overwrite):
            return
        metrics = self.last_values()
        result = {"format_version": FORMAT_VERSION, "status": status, "steps": metrics.get("step", 0)}
        result |= {"error": error, "metrics": metrics, **json.loads(self._facts.read_text(encoding="utf-8"))}
        _write_whole(self.result, json.dumps(result, indent=2) + "\n")

    def rows(self) -> Iterator[dict[str, Any]]:
        """The lines of metrics.jsonl. Any that is no step's record, as a killed writer leaves, gets a notice."""
        if not self.metrics.exists():
            return
        unreadable = []
        with self.metrics.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    row = json.loads(line)
                except (ValueError, RecursionError):
                    row = None
                if isinstance(row, dict) and isinstance(row.get("step"), int):
                    yield row
                elif line.strip():
                    unreadable.append(number)
        if unreadable:
            log.warning(
                "%s: %d line(s) are left out as unreadable, from line %d.", self.metrics, len(unreadable), unreadable[0]
            )

    def last_values(self) -> dict[str, Any]:
        return {name: value for row in self.rows() for name, value in row.items()}


def outcome_of(error: BaseException) -> tuple[str, str | None]:
    """The status and message of a run that `error` ended."""
    if isinstance(error, KeyboardInterrupt):
        return "stopped", None
    return "failed", str(error) if isinstance(error, IsogradError) else f"{type(error).__name__}: {error}"


def metrics_line(row: Mapping[str, float]) -> str:
    """JSON has no NaN or infinity, so they are written as null."""
    return json.dumps({name: value if math.isfinite(value) else None for name, value in row.items()}) + "\n"


def _write_whole(file: Path, text: str) -> None:
    partial = file.with_name(f".{file.name}.{uuid.uuid4().hex}")
    partial.write_text(text, encoding="utf-8")
    partial.replace(file)
