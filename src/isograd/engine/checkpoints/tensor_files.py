"""Named tensors in torch's distributed checkpoint, read so that no code in it can run."""

import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from isograd.engine.checkpoints.manifest import Damaged
from isograd.errors import IsogradError, describe, in_plain_words, one_line
from isograd.models.weight_files import Stored

INDEX = ".metadata"

_INDEX_CLASSES = {
    "torch.distributed.checkpoint.metadata": (
        "Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata",
        "TensorProperties", "_MEM_FORMAT_ENCODING",
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))),
}  # fmt: skip


def write_tensors(tensors: Mapping[str, Tensor], folder: Path, group: ProcessGroup | None) -> None:
    """Each rank gives its CPU tensors, and gets a file. Collective: a failure raises on every rank."""
    _allow_one_process()
    try:
        # Copying ahead would open a CUDA stream, on device 0, for tensors that are on the CPU already.
        dcp.save(dict(tensors), storage_writer=_Writer(folder, per_thread_copy_ahead=0), process_group=group)
    except dcp.CheckpointException as error:
        raise _first_failure(error) from error


def files_of_rank(folder: Path, rank: int) -> list[Path]:
    return sorted(folder.glob(f"__{rank}_*"))


class TensorFiles(dcp.FileSystemReader):
    """Nothing here is collective."""

    def __init__(self, folder: Path, verified: Mapping[str, str]) -> None:
        super().__init__(folder)
        try:
            with (folder / INDEX).open("rb") as stream:
                self._index: Metadata = _IndexUnpickler(stream).load()
            entries = self._index.state_dict_metadata
            # torch would unpickle any other entry, and import what a descriptor names.
            tensors = {name: entry for name, entry in entries.items() if isinstance(entry, TensorStorageMetadata)}
            places = self._index.storage_data.values()
            if len(tensors) < len(entries) or any(place.transform_descriptors for place in places):
                raise ValueError("it lists more than plain tensors")
            if not {INDEX, *(place.relative_path for place in places)} <= verified.keys():
                raise ValueError("it lists files that have no checksum")
        except Exception as error:
            raise Damaged(f"{INDEX} is refused: {one_line(error)}") from error
        self.contents = {name: Stored(tuple(entry.size), entry.properties.dtype) for name, entry in tensors.items()}

    def read_into(self, tensors: Mapping[str, Tensor]) -> None:
        """Fill this rank's part of each, however it was split when written."""
        if missing := tensors.keys() - self.contents.keys():
            raise IsogradError(f"{self.path} lacks {min(missing)}. Was it written with another transformers?")
        _allow_one_process()
        try:
            dcp.load({name: tensor.detach() for name, tensor in tensors.items()}, storage_reader=self, no_dist=True)
        except dcp.CheckpointException as error:
            raise _first_failure(error) from error

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._index


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _INDEX_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it would call {module}.{name}")
        return super().find_class(module, name)


class _Writer(dcp.FileSystemWriter):
    def write_data(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().write_data(*args, **kwargs)
        except Exception as error:
            raise in_plain_words(error) from None  # now, as an error loses its causes on its way to other ranks

    def storage_meta(self) -> None:
        """It would hold the folder's path, which is about to change."""


def _first_failure(error: dcp.CheckpointException) -> IsogradError:
    """torch's own error is no `Exception`, and so would pass every handler."""
    rank, (cause, _) = min(error.failures.items())
    worded = in_plain_words(cause)
    return worded if isinstance(worded, IsogradError) else IsogradError(f"Rank {rank} failed: {describe(cause)}")


def _allow_one_process() -> None:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
