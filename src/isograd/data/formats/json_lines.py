"""JSON Lines: an object on each line."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from isograd.data.formats.entries import Entry, Wanted
from isograd.data.formats.text_files import read_lines
from isograd.errors import IsogradError

_LINES_TO_JUDGE_BY = 50  # if none of the first fits, it is the file that is wrong
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda name: None, strict=False)


def read_json_lines(file: Path, wanted: Wanted) -> Iterator[Entry]:
    find = lru_cache(1024)(wanted.find)
    objects = judged_objects(file, read_lines(file), lambda record, line: wanted.require(list(record), file, line))
    for number, _, record in objects:
        if isinstance(record, ValueError):
            yield Entry(number, problem=str(record))
            continue
        cells = list(record.values())
        yield wanted.entry(number, {role: [cells[n] for n in places] for role, places in find(tuple(record)).items()})


def judged_objects(
    file: Path,
    lines: Iterable[str],
    require: Callable[[dict[str, Any], int], object],
    decoder: json.JSONDecoder = _DECODER,
) -> Iterator[tuple[int, str, dict[str, Any] | ValueError]]:
    """Each line's number, text, and object or fault. Raises if `require` refuses all of the first lines."""
    refusals: list[IsogradError] | None = []  # None once a line has fitted
    for number, line in enumerate(lines, 1):
        if refusals and len(refusals) == _LINES_TO_JUDGE_BY:
            break
        if not line.strip():
            continue
        try:
            record = parse_object(line, decoder)
        except ValueError as error:
            if refusals is not None:
                advice = "JSON Lines has one whole object on each line, and no array."
                refusals.append(IsogradError(f"{file}, line {number}: {error}. {advice}"))
            yield number, line, error
            continue
        if refusals is not None:
            try:
                require(record, number)
            except IsogradError as refusal:
                refusals.append(refusal)
            else:
                refusals = None
        yield number, line, record
    if refusals:
        raise refusals[0]


def parse_object(text: str, decoder: json.JSONDecoder = _DECODER) -> dict[str, Any]:
    """By default, numbers stay as they were written."""
    try:
        record = decoder.decode(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})") from None
    if not isinstance(record, dict):
        raise ValueError("it is no JSON object")
    return record
