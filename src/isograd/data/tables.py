"""Read named columns of a delimited table, every cell as text."""

import csv
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

from isograd.data.text_files import read_lines
from isograd.errors import ConfigError, IsogradError

MAX_LINES_BEFORE_HEADER = 50

_DELIMITERS = ",\t;|"


def read_columns(file: Path, columns: Mapping[str, str]) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's first line number and its cells. `columns` maps config keys to column names."""
    lines = read_lines(file)
    top = list(itertools.islice(lines, MAX_LINES_BEFORE_HEADER + 1))
    header_line, delimiter, header = _find_header(file, top, columns)
    places = [header.index(_plain(name)) for name in columns.values()]
    rows = csv.reader(
        itertools.chain(top[header_line:], lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    while True:
        line = header_line + rows.line_num + 1
        try:
            cells = [cell.strip() for cell in next(rows)]
        except StopIteration:
            return
        except csv.Error as error:
            raise IsogradError(
                f'{file}, line {line}: {error}. Put such a cell in quotes, and write each quote inside it as "".'
            ) from error
        if any(cells[len(header) :]):
            raise IsogradError(
                f"{file}, line {line} has {len(cells)} cells, but the header has {len(header)}. "
                f"Put quotes around a cell that contains {delimiter!r}."
            )
        if any(cells) and (_plain(cells[0]) != header[0] or _names(cells) != header):  # joined files repeat it
            yield line, [cells[place] if place < len(cells) else "" for place in places]


def _find_header(file: Path, top: list[str], columns: Mapping[str, str]) -> tuple[int, str, list[str]]:
    """The header's line number, delimiter and names. Title rows may stand above it."""
    wanted = [_plain(name) for name in columns.values()]
    guesses = [
        (number, delimiter, _names(_split(line, delimiter)))
        for number, line in enumerate(top, 1)
        for delimiter in _DELIMITERS
        if line.strip()
    ]
    if not guesses:
        raise IsogradError(f"{file} is empty.")
    # The first of the best: the most wanted names, and else at least looking like a table.
    best = max(guesses, key=lambda guess: (sum(name in guess[2] for name in wanted), len(guess[2]) > 1))
    number, _, header = best
    for (key, name), plain_name in zip(columns.items(), wanted, strict=True):
        if header.count(plain_name) > 1:
            raise ConfigError(key, f'{file}, line {number} has two columns named "{name}". Rename one.')
        if plain_name not in header:
            others = [other for other in header if other and other not in wanted]
            example = others[0] if len(others) == 1 else "NAME"
            found = ", ".join(header)[:300]
            raise ConfigError(
                key, f'{file} has no column "{name}". Its columns (line {number}) are: {found}. Set {key}={example}.'
            )
    return best


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), [])


def _names(cells: list[str]) -> list[str]:
    names = [_plain(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _plain(name: str) -> str:
    return " ".join(name.split()).casefold()
