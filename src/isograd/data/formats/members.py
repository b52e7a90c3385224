"""Samples made of files that share a name, in a tar or a folder: 7.jpg, 7.txt, 7.json and 7.cls."""

import codecs
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from isograd.data.formats.entries import MAX_TEXT_CHARACTERS, Entry, Wanted
from isograd.data.formats.json_lines import parse_object

IMAGE_SUFFIXES = frozenset({"jpg", "jpeg", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "avif"})
MAX_MEMBER_BYTES = 8 * MAX_TEXT_CHARACTERS

_USUAL = {"text": ("txt", "caption", "text"), "label": ("cls",)}


def is_litter(name: str) -> bool:
    """What macOS and editors leave beside files, such as ._7.jpg."""
    return any(part == "__MACOSX" or (part.startswith(".") and part not in (".", "..")) for part in name.split("/"))


class Members:
    """Finds each sample's files among `names`, which need not be in any order."""

    def __init__(self, names: Iterable[str], wanted: Wanted, read: Callable[[str], bytes]) -> None:
        """`read` gives at most one byte over `MAX_MEMBER_BYTES`."""
        self._wanted = wanted
        self._read = read
        self._endings = {
            role: _USUAL[role] if role in _USUAL and wanted.is_default(role) else (name.lower(), f"{name.lower()}.txt")
            for role, name in wanted.roles.items()
        }
        if "image" in self._endings and wanted.is_default("image"):
            self._endings["image"] = tuple(IMAGE_SUFFIXES)
        roles = {ending: role for role, endings in self._endings.items() for ending in endings} | {"json": "json"}
        self.images: list[tuple[str, str]] = []  # name and key
        self.by_key: dict[str, dict[str, str]] = {}
        for name in names:
            parts = name.split(".")
            for cut in range(max(1, len(parts) - 3), len(parts)):  # the longest ending first
                if role := roles.get(".".join(parts[cut:]).lower()):
                    key = ".".join(parts[:cut])
                    if role == "image":
                        self.images.append((name, key))
                    else:
                        self.by_key.setdefault(key, {})[role] = name
                    break

    @cached_property
    def samples(self) -> list[tuple[str, str | None]]:
        """Each image and its other files' key: 7.txt, 7.jpg.txt or, as in webdataset, 7.txt for 7.left.jpg."""
        claimed, samples = {key for _, key in self.images}, []
        for name, key in self.images:
            folder, slash, base = name.rpartition("/")
            stem = folder + slash + base.partition(".")[0]
            beside = next((own for own in (key, name, stem) if own in self.by_key), None)
            if beside in (key, name, None) or stem not in claimed:  # or it is 7.jpg's mask or depth map
                samples.append((name, beside))
        return samples

    def entry(self, line: int, key: str | None, image: str | None = None) -> Entry:
        files = self.by_key.get(key, {}) if key is not None else {}
        values: dict[str, list[Any]] = {}
        try:
            if "json" in files:
                values = self._from_json(files["json"], essential=self._wanted.required[1] not in files)
            values |= {role: [self._text(name)] for role, name in files.items() if role != "json"}
            entry = self._wanted.entry(line, values | {"image": [image]})
        except ValueError as error:
            entry = Entry(line, problem=str(error))
        return entry._replace(problem=f"{image or key}: {entry.problem}") if entry.problem else entry

    def pairs(self, line_of: Callable[[str], int]) -> Iterator[Entry]:
        """Of texts."""
        return (self.entry(line_of(next(iter(files.values()))), key) for key, files in self.by_key.items())

    def _from_json(self, name: str, essential: bool) -> dict[str, list[Any]]:
        try:
            record = parse_object(self._text(name))
        except ValueError:
            if essential:
                raise
            return {}
        cells = list(record.values())
        values = {role: [cells[n] for n in places] for role, places in self._wanted.find(list(record)).items()}
        if "text" in self._wanted.roles and self._wanted.is_default("text"):
            for other in ("caption", "captions"):  # img2dataset's name comes before a page's title
                if other in record and "text" not in record:
                    values["text"] = [record[other]]
        return values

    def _text(self, name: str) -> str:
        if len(content := self._read(name)) > MAX_MEMBER_BYTES:
            raise ValueError(f"{Path(name).name} is over the limit of {MAX_MEMBER_BYTES:,} bytes")
        wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        for encoding in ("utf-16",) if wide else ("utf-8-sig", "cp1252"):
            try:
                if "\0" not in (text := content.decode(encoding)):
                    return text
            except UnicodeError:
                continue
        raise ValueError(f"{Path(name).name} is not text in UTF-8, UTF-16 or Windows-1252")
