"""CSV and TSV, with every cell as text."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path

from isograd.data.formats.entries import Entry, Wanted, plain_name
from isograd.data.formats.text_files import read_lines
from isograd.errors import IsogradError

MAX_LINES_BEFORE_HEADER = 50

_DELIMITERS = ",\t;|"


def read_table(file: Path, wanted: Wanted) -> Iterator[Entry]:
    lines = read_lines(file)
    top = list(itertools.islice(lines, MAX_LINES_BEFORE_HEADER + 1))
    header_line, delimiter, header = _find_header(file, top, wanted)
    roles = wanted.require(header, file, header_line)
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
        if any(cells) and (plain_name(cells[0]) != header[0] or _names(cells) != header):  # joined files repeat it
            cells += [""] * (len(header) - len(cells))
            yield wanted.entry(line, {role: [cells[place] for place in places] for role, places in roles.items()})


def _find_header(file: Path, top: list[str], wanted: Wanted) -> tuple[int, str, list[str]]:
    """The header's line number, delimiter and names. Title rows may stand above it."""
    guesses = [
        (number, delimiter, _names(_split(line, delimiter)))
        for number, line in enumerate(top, 1)
        for delimiter in _DELIMITERS
        if line.strip()
    ]
    if not guesses:
        raise IsogradError(f"{file} is empty.")
    # The first of the best: the most wanted names, and else at least looking like a table.
    return max(guesses, key=lambda guess: (len(wanted.find(guess[2])), len(guess[2]) > 1))


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), [])


def _names(cells: list[str]) -> list[str]:
    names = [plain_name(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names
