"""Hugging Face datasets, saved on disk or by name, as the Arrow files that hold them."""

import json
from pathlib import Path

from isograd.config.paths import HUB_DATASET
from isograd.errors import IsogradError, one_line

_SPLITS = {False: ("train",), True: ("validation", "valid", "val", "dev", "test")}


def saved_dataset_files(folder: Path, for_evaluation: bool) -> list[Path] | None:
    """None if `folder` was not written by `save_to_disk`."""
    try:
        if (listing := folder / "dataset_dict.json").is_file():
            split = _choose(json.loads(listing.read_bytes())["splits"], for_evaluation, f"{folder}/SPLIT")
            return saved_dataset_files(folder / split, for_evaluation)
        if (listing := folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
            return [folder / file["filename"] for file in json.loads(listing.read_bytes())["_data_files"]]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise IsogradError(f"{listing} cannot be read: {error!r}.") from error
    return None


def hub_dataset_files(path: str, for_evaluation: bool) -> list[Path]:
    parts = HUB_DATASET.fullmatch(path)
    assert parts is not None
    try:
        import datasets
    except ImportError as error:
        raise IsogradError(
            f"{path} does not exist. To read it as a Hugging Face dataset, install isograd's datasets extra."
        ) from error
    try:
        splits = datasets.load_dataset(parts["name"], parts["config"])
    except Exception as error:
        raise IsogradError(f"{path} does not exist, and the Hub gives no such dataset: {one_line(error)}") from error
    split = parts["split"] or _choose(list(splits), for_evaluation, f"{path}@SPLIT")
    if split not in splits:
        raise IsogradError(f"{parts['name']} has no split {split}. It has {', '.join(splits)}.")
    return [Path(file["filename"]) for file in splits[split].cache_files]


def _choose(splits: list[str], for_evaluation: bool, explicit: str) -> str:
    if not (usual := [split for split in _SPLITS[for_evaluation] if split in splits]):
        raise IsogradError(f"Write {explicit}, with one of: {', '.join(splits)}.")
    return usual[0]
