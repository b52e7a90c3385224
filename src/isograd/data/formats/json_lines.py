"""JSON Lines: an object on each line."""

import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from isograd.data.formats.entries import Entry, Wanted
from isograd.data.formats.text_files import read_lines
from isograd.errors import IsogradError

_LINES_TO_JUDGE_BY = 50  # if none of the first has the columns, it is the file that is wrong
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda name: None, strict=False)


def read_json_lines(file: Path, wanted: Wanted) -> Iterator[Entry]:
    find = lru_cache(1024)(wanted.find)
    refusals: list[IsogradError] | None = []  # None once a line has fitted
    for number, line in enumerate(read_lines(file), 1):
        if not line.strip():
            continue
        try:
            record = parse_object(line)
            if refusals is not None:
                wanted.require(list(record), file, number)
                refusals = None
        except (ValueError, IsogradError) as error:
            if refusals is not None:
                advice = f"{file}, line {number}: {error}. JSON Lines has one whole object on each line, and no array."
                refusals.append(error if isinstance(error, IsogradError) else IsogradError(advice))
                if len(refusals) == _LINES_TO_JUDGE_BY:
                    break
            yield Entry(number, problem=str(error) if isinstance(error, ValueError) else "it lacks a column")
            continue
        cells = list(record.values())
        yield wanted.entry(number, {role: [cells[n] for n in places] for role, places in find(tuple(record)).items()})
    if refusals:
        raise refusals[0]


def parse_object(text: str) -> dict[str, Any]:
    """Numbers stay as they were written."""
    try:
        record = _DECODER.decode(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})") from None
    if not isinstance(record, dict):
        raise ValueError("it is no JSON object")
    return record
