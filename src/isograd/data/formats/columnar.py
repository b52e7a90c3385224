"""Parquet, and the Arrow files of Hugging Face datasets."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from isograd.data.formats.entries import Entry, Wanted
from isograd.data.formats.rollouts import rollout_entry
from isograd.errors import IsogradError, one_line

_ROWS_AT_ONCE = 256  # they may hold images


def read_parquet(file: Path, wanted: Wanted) -> Iterator[Entry]:
    def open_file() -> tuple[pa.Schema, Callable[[list[str]], Iterable[pa.RecordBatch]]]:
        reader = pq.ParquetFile(file)
        return reader.schema_arrow, lambda names: reader.iter_batches(_ROWS_AT_ONCE, columns=names, use_threads=False)

    return _read(file, wanted, open_file)


def read_arrow(file: Path, wanted: Wanted) -> Iterator[Entry]:
    def open_file() -> tuple[pa.Schema, Callable[[list[str]], Iterable[pa.RecordBatch]]]:
        mapped = pa.memory_map(str(file))
        table = (pa.ipc.open_file if mapped.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream)(mapped).read_all()
        return table.schema, lambda names: table.select(names).to_batches(_ROWS_AT_ONCE)

    return _read(file, wanted, open_file)


def _read(file: Path, wanted: Wanted, open_file: Callable[[], tuple[Any, Any]]) -> Iterator[Entry]:
    row = 0
    try:
        schema, batches = open_file()
        if wanted.kind == "chat":
            if "messages" not in schema.names:
                raise IsogradError(f'{file} has no column "messages". Its columns are: {", ".join(schema.names)}.')
            for batch in batches(schema.names):
                for record in batch.to_pylist(maps_as_pydicts="lossy"):
                    row += 1
                    yield rollout_entry(row, record)
            return
        roles = {role: [schema.names[n] for n in places] for role, places in wanted.require(schema.names, file).items()}
        for batch in batches(list(dict.fromkeys(name for names in roles.values() for name in names))):
            batch.validate(full=True)
            columns = {name: _named(values, schema, name) for name, values in batch.to_pydict().items()}
            for place in range(len(batch)):
                row += 1
                yield wanted.entry(row, {role: [columns[n][place] for n in names] for role, names in roles.items()})
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise IsogradError(
            f"{file} is damaged or cut short{f' after row {row}' * bool(row)}: {one_line(error)}"
        ) from error


def _named(values: list[Any], schema: pa.Schema, column: str) -> list[Any]:
    """The datasets package stores a class as a number, and the names in the schema."""
    try:
        names = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]
        return [names[value] if isinstance(value, int) and value >= 0 else None for value in values]
    except (TypeError, LookupError, ValueError):
        return values
