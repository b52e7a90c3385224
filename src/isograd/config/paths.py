"""What a data path may be besides a file or a folder: a glob, a brace range, or a dataset on the Hub."""

import re
from pathlib import Path

from isograd.errors import IsogradError

MAX_EXPANSION = 10**6
HUB_DATASET = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<config>[\w.+-]+))?(@(?P<split>[\w.-]+))?")

_BRACES = re.compile(r"\{(?:(\d{1,18})\.\.(\d{1,18})|([^{}]*,[^{}]*))\}")
_DATA_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".pq", ".tar", ".arrow", ".gz")


def is_pattern(path: str) -> bool:
    return bool(_BRACES.search(path) or re.search(r"[*?[]", path))


def is_hub_dataset(path: str) -> bool:
    """Not if it looks like a misspelt local path."""
    local = Path(path.partition("/")[0]).exists() or path.lower().endswith(_DATA_SUFFIXES)
    return bool(HUB_DATASET.fullmatch(path)) and not local


def expand_braces(pattern: str) -> list[str]:
    """As a shell does: {000..127} and {a,b}."""
    names, position = [""], 0
    for braces in _BRACES.finditer(pattern):
        first, last, listed = braces.groups()
        count = listed.count(",") + 1 if listed else abs(int(last) - int(first)) + 1
        if len(names) * count > MAX_EXPANSION:
            raise IsogradError(f"{pattern} names over {MAX_EXPANSION:,} files.")
        if listed:
            options = listed.split(",")
        else:
            lowest = min(first, last, key=int)
            options = [str(int(lowest) + n).zfill(len(lowest)) for n in range(count)]
        names = [name + pattern[position : braces.start()] + option for name in names for option in options]
        position = braces.end()
    return [name + pattern[position:] for name in names]
