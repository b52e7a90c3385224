"""Rollout records, from JSON Lines, Parquet or Arrow."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from isograd.data.chat.records import naming, parse_record, prompt_of
from isograd.data.formats.entries import Entry
from isograd.data.formats.json_lines import parse_object
from isograd.data.formats.text_files import read_lines
from isograd.data.sources import BadSample
from isograd.errors import IsogradError

MAX_RECORD_CHARACTERS = 2**27  # a record may hold a video

_DECODER = json.JSONDecoder(strict=False)
_LINES_TO_JUDGE_BY = 50  # if none of the first has messages, it is the file that is wrong


def read_rollout_lines(file: Path) -> Iterator[Entry]:
    refusals: list[str] | None = []  # None once a line has fitted
    for number, line in enumerate(read_lines(file, MAX_RECORD_CHARACTERS), 1):
        if refusals and len(refusals) == _LINES_TO_JUDGE_BY:
            break
        if not line.strip():
            continue
        try:
            record = parse_object(line, _DECODER)
        except ValueError as error:
            if refusals is not None:
                refusals.append(f"line {number}: {error}. JSON Lines has one whole object on each line, and no array")
            yield Entry(number, problem=f"{_id_in(line)}{error}")
            continue
        if refusals is not None and "messages" not in record:
            refusals.append(f'line {number} has no "messages". Its keys are: {", ".join(record)[:300]}')
        else:
            refusals = None
        yield rollout_entry(number, record, line.strip())
    if refusals:
        raise IsogradError(f"{file}, {refusals[0]}.")


def rollout_entry(line: int, record: dict[str, Any], text: str | None = None) -> Entry:
    """`text` is the record as JSON."""
    try:
        with naming(record):
            if _is_prompt(record):  # good for live sampling
                prompt_of(record)
                return Entry(line, [text or json.dumps(record, default=str)])
            rollout = parse_record(record)
    except BadSample as error:
        return Entry(line, problem=str(error))
    return Entry(line, [text or json.dumps(record, default=str)], label=rollout.task, value=rollout.value)


def decode_record(text: str) -> dict[str, Any]:
    return _DECODER.decode(text)


def _is_prompt(record: dict[str, Any]) -> bool:
    messages = record.get("messages")
    return isinstance(messages, list) and all(isinstance(m, dict) and m.get("role") != "assistant" for m in messages)


def _id_in(broken: str) -> str:
    try:
        name, _ = _DECODER.raw_decode(broken.partition('"record_id"')[2].lstrip(": \t")[:100])
    except ValueError:
        return ""
    return f"record {name!r}: "
