"""Open a checkpoint that is whole, and take a model from it or from an export."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import nn

from isograd.comm import rank, world_size
from isograd.comm.agreeing import on_all_ranks, on_main
from isograd.config.building import from_stored
from isograd.config.schema import Config
from isograd.engine.checkpoints.locating import is_export, locate_model
from isograd.engine.checkpoints.manifest import Damaged, Manifest, read_manifest, verify_files
from isograd.engine.checkpoints.state import model_tensors
from isograd.engine.checkpoints.store import DESCRIPTION
from isograd.engine.checkpoints.tensor_files import TensorFiles
from isograd.errors import ConfigError, IsogradError
from isograd.models.blueprint import Saved

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest
    tensors: TensorFiles
    passed_over: dict[Path, str]  # newer ones, and their damage

    @property
    def saved(self) -> Saved:
        return Saved(str(self.folder / DESCRIPTION), self._fill)

    def _fill(self, model: nn.Module, optional: frozenset[str]) -> None:
        absent = {f"model/{name}" for name in optional} - self.tensors.contents.keys()
        self.tensors.read_into({name: tensor for name, tensor in model_tensors(model).items() if name not in absent})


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
            if not on_main(folder.exists):
                raise IsogradError(f"{folder} was pruned by its run while it was being read. Try again.") from None
            damaged[folder] = str(damage)
            if len(damaged) < len(candidates):
                log.warning("%s is damaged, and is passed over: %s.", folder, damage)
    raise IsogradError(
        f"{candidates[-1]} is damaged: {damaged[candidates[-1]]}. "
        "There is no other checkpoint to fall back on. Nothing has been deleted."
    )


def open_saved_model(folder: Path, step: str | None, config: Config) -> Saved:
    """Of a run, a checkpoint or an export. Collective."""
    candidates = on_main(partial(locate_model, folder, step))
    if on_main(partial(is_export, candidates[0])):
        log.info("The model is that of %s", candidates[0])
        return Saved(str(candidates[0]), None)
    checkpoint = open_first_whole(candidates)
    log.info("The model is that of %s", checkpoint.folder)
    if _adapters(theirs := from_stored(checkpoint.manifest.config)) != _adapters(config) and theirs.model.lora.rank:
        raise IsogradError(
            f"{checkpoint.folder} has LoRA adapters, under other model.lora or model.freeze settings. "
            "Use the same, or start from its merged export."
        )
    return checkpoint.saved


def open_initial_model(config: Config) -> Saved | None:
    """For a run that has no checkpoint of its own. Collective."""
    if (origin := config.checkpoint.init_from) is None:
        return None
    try:
        return open_saved_model(Path(origin), None, config)
    except IsogradError as error:
        raise ConfigError("checkpoint.init_from", f"checkpoint.init_from: {error}") from error


def _adapters(config: Config) -> tuple[object, ...]:
    lora = config.model.lora
    return lora.rank, lora.alpha or lora.rank, sorted(lora.targets), config.model.freeze
