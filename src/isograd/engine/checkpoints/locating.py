"""Find the model that a user means by a folder: a run, one checkpoint or an export."""

from collections.abc import Sequence
from pathlib import Path

from isograd.engine.checkpoints.manifest import FILE_NAME, Damaged, Manifest, read_manifest
from isograd.engine.checkpoints.store import DESCRIPTION, step_of
from isograd.engine.run_folder import RunFolder
from isograd.errors import IsogradError


def locate_model(path: Path, step: str | None = None) -> list[Path]:
    """The folders to try, in order. `step` is a number or "best"; without it a run's newest comes first."""
    if not path.is_dir():
        raise IsogradError(f"{path} is not a folder.")
    run = RunFolder(path.parent if path.name == "checkpoints" else path)
    if checkpoints := run.checkpoints.newest_first():
        return checkpoints if step is None else _of_step(run, checkpoints, step)
    if step is not None:
        raise IsogradError(f"{path} holds no checkpoints to choose from. --step needs a run folder.")
    if (path / FILE_NAME).is_file() or (path / DESCRIPTION / "config.json").is_file() or is_export(path):
        return [path]
    if is_export(run.export):
        return [run.export]
    raise IsogradError(f"{path} holds no checkpoint, and no export of a whole model.")


def is_export(path: Path) -> bool:
    return (path / "config.json").is_file()


def first_manifest(candidates: Sequence[Path]) -> Manifest | None:
    """For a quick look before any rank starts. Nothing else of the checkpoint is checked."""
    for folder in candidates:
        try:
            return read_manifest(folder)
        except Damaged:
            continue
    return None


def _of_step(run: RunFolder, checkpoints: list[Path], step: str) -> list[Path]:
    if step == "best":
        if (best := run.checkpoints.best()) is None:
            raise IsogradError(f"{run.root} has no best checkpoint. A run keeps one if checkpoint.best is set.")
        return [best[0]]
    if chosen := [path for path in checkpoints if step.isdecimal() and step_of(path) == int(step)]:
        return chosen
    steps = ", ".join(map(str, sorted({step_of(path) for path in checkpoints})))
    raise IsogradError(f"{run.root} has no checkpoint of step {step}. It has {steps}.")
