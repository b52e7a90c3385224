"""The files of a run. The launcher uses this too, so it imports no torch."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from isograd.disk import write_whole
from isograd.engine.checkpoints.store import CheckpointStore
from isograd.engine.metrics_file import last_values
from isograd.errors import ConfigError, IsogradError, in_plain_words

FORMAT_VERSION = 1


class RunFolder:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(root)
        self.config = self.root / "config.yaml"
        self.metrics = self.root / "metrics.jsonl"
        self.bad_samples = self.root / "bad_samples.jsonl"
        self.result = self.root / "result.json"
        self.tensorboard = self.root / "tensorboard"
        self.checkpoints = CheckpointStore(self.root / "checkpoints")
        self.export = self.root / "export"
        self.logs = self.root / "logs"
        self.lock = self.logs / "lock"
        self._facts = self.logs / "start.json"

    def is_a_run(self) -> bool:
        return self.config.is_file() and (self._facts.is_file() or self.result.is_file())

    def in_use(self) -> Path | None:
        """A file that a new run would destroy. An attempt that ended before its first step leaves none."""
        if self.metrics.is_file() and self.metrics.stat().st_size > 0:
            return self.metrics
        kept = [self.export] if self._facts.exists() else [self.export, self.config, self.result]
        return next((file for file in [*kept, *self.checkpoints.newest_first()] if file.exists()), None)

    def create(self) -> None:
        try:
            self.logs.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError("run_dir", f"run_dir={self.root} cannot be created: {error.strerror}.") from error

    def start(self, config_yaml: str, facts: Mapping[str, Any]) -> None:
        """`facts` go into the result, whichever process lives to write it."""
        write_whole(self._facts, json.dumps(facts))
        write_whole(self.config, config_yaml)
        self.result.unlink(missing_ok=True)

    def attempt(self) -> str | None:
        """Differs after each start."""
        return _read_json(self._facts).get("attempt")

    def finish(self, status: str, error: str | None = None, overwrite: bool = True) -> None:
        """Write result.json, if the run got as far as starting."""
        if not self._facts.exists() or (self.result.exists() and not overwrite):
            return
        metrics = last_values(self.metrics)
        result = {"format_version": FORMAT_VERSION, "status": status, "steps": metrics.get("step", 0)}
        result |= {"error": error, "metrics": metrics, **_read_json(self._facts)}
        write_whole(self.result, json.dumps(result, indent=2) + "\n")

    def has_finished(self, steps: int) -> bool:
        result = _read_json(self.result)
        return (result.get("status"), result.get("steps")) == ("finished", steps) and self.export.is_dir()


def outcome_of(error: BaseException) -> tuple[str, str | None]:
    """The status and message of a run that `error` ended."""
    if isinstance(error := in_plain_words(error), KeyboardInterrupt):
        return "stopped", None
    return "failed", str(error) if isinstance(error, IsogradError) else f"{type(error).__name__}: {error}"


def _read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}
