"""Export or evaluate a model that a run has left."""

from collections.abc import Sequence
from pathlib import Path

from isograd.config.schema import Config
from isograd.data.sharing import open_splits_on_node
from isograd.engine.checkpoints.reading import Checkpoint, open_first_whole, open_saved_model
from isograd.engine.checkpoints.store import DESCRIPTION
from isograd.engine.console import logging_to
from isograd.engine.metrics_file import metrics_line
from isograd.engine.run_folder import RunFolder
from isograd.errors import ConfigError, IsogradError
from isograd.launch.process import Process
from isograd.models.export import export_saved
from isograd.tasks.contrastive.encoders import Encoders


def export(candidates: Sequence[Path], out: Path | None, dtype: str | None) -> None:
    """In one process."""
    with logging_to(None, console=True):
        checkpoint = open_first_whole(candidates)
    out = out or _default_folder(checkpoint)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise IsogradError(f"{out} exists already. Choose another folder with --out.")
    dtype = dtype or checkpoint.manifest.config["model"]["dtype"]
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        export_saved(checkpoint.folder / DESCRIPTION, checkpoint.fill, out, dtype)
    except OSError as error:
        raise IsogradError(f"{out} cannot be written: {error.strerror}.") from error
    print(f"Step {checkpoint.manifest.progress.step} is exported to {out}")


def evaluate(candidates: Sequence[Path], config: Config, process: Process) -> None:
    """Print the scores as one line of JSON. Collective."""
    with logging_to(None, console=process.is_main):
        config, fill = open_saved_model(config, candidates)
        if not (source := open_splits_on_node(config.data).eval):
            raise ConfigError("data.eval_path", "There is no evaluation data. Set data.eval_path.")
        scores = Encoders(config, process, source, fill).evaluator.scores(source)
    if process.is_main:
        print(metrics_line({f"eval/{name}": score for name, score in scores.items()}), end="", flush=True)


def _default_folder(checkpoint: Checkpoint) -> Path:
    """`export` is for the newest checkpoint, and is never written over from here."""
    step = checkpoint.manifest.progress.step
    run = RunFolder(checkpoint.folder.parents[1])
    if checkpoint.folder.parent != run.checkpoints.root:
        return checkpoint.folder.with_name(f"export-{step}")
    newest = run.checkpoints.newest_first()[:1] == [checkpoint.folder]
    return run.export if newest and not run.export.exists() else run.root / f"export-{step}"
