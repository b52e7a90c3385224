"""A folder of images, with a caption file beside each, or with a subfolder for each class."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from isograd.data.formats.entries import Entry, Wanted
from isograd.data.formats.members import MAX_MEMBER_BYTES, Members, is_litter
from isograd.errors import IsogradError

SPLIT_NAMES = frozenset({"train", "training", "val", "valid", "validation", "dev", "test", "testing", "eval"})

_TABLES = (".csv", ".tsv", ".jsonl", ".json", ".parquet")


def list_folder(root: Path) -> list[str]:
    """All files at any depth, relative and sorted. Links are followed, but not in circles."""
    names, pending = [], [("", frozenset[tuple[int, int]]())]
    while pending:
        prefix, above = pending.pop()
        facts = (root / prefix).stat()
        if (identity := (facts.st_dev, facts.st_ino)) in above:
            continue
        with os.scandir(root / prefix) as children:
            for child in children:
                if is_litter(child.name):
                    continue
                if child.is_dir():
                    pending.append((f"{prefix}{child.name}/", above | {identity}))
                else:
                    names.append(prefix + child.name)
    return sorted(names)


def read_folder(root: Path, names: Sequence[str], wanted: Wanted) -> Iterator[Entry]:
    def read(name: str) -> bytes:
        try:
            with (root / name).open("rb") as stream:
                return stream.read(MAX_MEMBER_BYTES + 1)
        except (FileNotFoundError, PermissionError) as error:
            raise ValueError(f"{name} cannot be opened: {error.strerror}") from error

    members = Members(names, wanted, read)
    tops = {name.partition("/")[0] for name, _ in members.images}
    if len(splits := sorted(top for top in tops if top.lower() in SPLIT_NAMES)) > 1:
        raise IsogradError(f"{root} holds the splits {', '.join(splits)}. Give one, such as {root / splits[0]}.")
    if wanted.columns.text and any(beside for _, beside in members.samples):
        for name, beside in members.samples:
            yield members.entry(0, beside, name)._replace(image=name)
        return
    if wanted.columns.text and (table := next((name for name in names if name.lower().endswith(_TABLES)), None)):
        raise IsogradError(
            f"{root} has images with no caption files, and the table {table}. Give that table, or set "
            "data.columns.text=null to take the subfolders as classes."
        )
    # The first level at which the paths differ names the classes, so that train/cat and train/dog work too.
    folders = {name.rpartition("/")[0] for name, _ in members.images} - {""}
    depth = len(Path(os.path.commonpath(list(folders) or [""])).parts)
    if len({part for folder in folders for part in folder.split("/")[depth : depth + 1]}) < 2:
        raise IsogradError(
            f"{root} has images, but neither caption files nor class subfolders. Put NAME.txt beside each NAME.jpg, "
            "or give the table that lists them."
        )
    for name, _ in members.images:
        if classes := name.split("/")[depth:-1]:
            yield wanted.entry(0, {"image": [name], "label": [classes[0].replace("_", " ")]})
        else:
            yield Entry(0, image=name, problem=f"{name}: it is in no class subfolder")
