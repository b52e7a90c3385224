"""Open a checkpoint that is whole, and take a model from it or from an export."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import nn

from isograd.comm import rank, world_size
from isograd.comm.agreeing import on_all_ranks, on_main
from isograd.config.schema import Config
from isograd.engine.checkpoints.locating import is_export, locate_model
from isograd.engine.checkpoints.manifest import Damaged, Manifest, read_manifest, verify_files
from isograd.engine.checkpoints.state import model_tensors
from isograd.engine.checkpoints.store import DESCRIPTION
from isograd.engine.checkpoints.tensor_files import TensorFiles
from isograd.errors import ConfigError, IsogradError
from isograd.models.clip import Fill

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest
    tensors: TensorFiles
    passed_over: dict[Path, str]  # newer ones, and their damage

    def fill(self, model: nn.Module) -> None:
        self.tensors.read_into(model_tensors(model))

    def as_model_of(self, config: Config) -> tuple[Config, Fill]:
        return _with_model_path(config, self.folder / DESCRIPTION), self.fill


def open_first_whole(candidates: Sequence[Path]) -> Checkpoint:
    """The ranks share the checking. Collective."""
    damaged: dict[Path, str] = {}
    for folder in candidates:
        try:
            manifest = on_main(partial(read_manifest, folder))
            own = dict(sorted(manifest.files.items())[rank() :: world_size()])
            on_all_ranks(partial(verify_files, folder, own))
            return Checkpoint(folder, manifest, TensorFiles(folder, manifest.files), damaged)
        except Damaged as damage:
            damaged[folder] = str(damage)
            if len(damaged) < len(candidates):
                log.warning("%s is damaged, and is passed over: %s.", folder, damage)
    raise IsogradError(
        f"{candidates[-1]} is damaged: {damaged[candidates[-1]]}. "
        "There is no other checkpoint to fall back on. Nothing has been deleted."
    )


def open_saved_model(config: Config, candidates: Sequence[Path]) -> tuple[Config, Fill | None]:
    """What a task needs to build the model that `locate_model` has found. Collective."""
    if on_main(partial(is_export, candidates[0])):
        log.info("The model is that of %s", candidates[0])
        return _with_model_path(config, candidates[0]), None
    checkpoint = open_first_whole(candidates)
    log.info("The model is that of %s", checkpoint.folder)
    return checkpoint.as_model_of(config)


def open_initial_model(config: Config) -> tuple[Config, Fill | None]:
    """For a run that has no checkpoint of its own. Collective."""
    if (origin := config.checkpoint.init_from) is None:
        return config, None
    try:
        return open_saved_model(config, on_main(partial(locate_model, Path(origin))))
    except IsogradError as error:
        raise ConfigError("checkpoint.init_from", f"checkpoint.init_from: {error}") from error


def _with_model_path(config: Config, path: Path) -> Config:

    return dataclasses.replace(config, model=dataclasses.replace(config.model, path=str(path)))
