"""CSV and TSV, with every cell as text."""

import ast
import contextlib
import csv
import itertools
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from isograd.data.formats.entries import LISTS, Entry, Wanted, plain_name
from isograd.data.formats.text_files import read_lines
from isograd.errors import IsogradError

MAX_LINES_BEFORE_HEADER = 50

_DELIMITERS = ",\t;|"
_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_LIST = re.compile(rf"\[\s*+(?:(?:{_STRING})[\s,]*+)*+\]")


def read_table(file: Path, wanted: Wanted) -> Iterator[Entry]:
    lines = read_lines(file)
    top = list(itertools.islice(lines, MAX_LINES_BEFORE_HEADER + 1))
    header_line, delimiter, header = _find_header(file, top, wanted)
    roles = wanted.require(header, file, header_line)
    feed = _Feed(itertools.chain(top[header_line:], lines), len(header) if delimiter == "\t" else 0)
    rows = csv.reader(feed, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line, feed.at_row_start = header_line + rows.line_num + 1, True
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
            values = {
                role: [_listed(cells[n]) if role in LISTS else cells[n] for n in own] for role, own in roles.items()
            }
            yield wanted.entry(line, values)


@dataclass
class _Feed:
    """Lines for the CSV parser. Many TSV files quote nothing, and there a cell's own quote must stay text."""

    lines: Iterator[str]
    tabbed_width: int  # 0 unless the cells are separated by tabs
    at_row_start: bool = True

    def __iter__(self) -> Iterator[str]:
        for line, following in itertools.pairwise(itertools.chain(self.lines, [""])):
            starts, self.at_row_start = self.at_row_start, False
            if starts and '"' in line and self._is_whole_row(line):
                try:
                    next(csv.reader([line], delimiter="\t", skipinitialspace=True, strict=True))
                except csv.Error as error:
                    # An open quote may be a cell that goes on in the next line.
                    if "end of data" not in str(error) or not following or self._is_whole_row(following):
                        line = '"' + line.rstrip("\r\n").replace('"', '""').replace("\t", '"\t"') + '"\n'
            yield line

    def _is_whole_row(self, line: str) -> bool:
        return line.count("\t") + 1 == self.tabbed_width


def _listed(cell: str) -> str | list[str]:
    """pandas writes a list into a cell as Python or NumPy would print it."""
    if cell.startswith("[") and _LIST.fullmatch(cell):
        with contextlib.suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
            return [ast.literal_eval(item) for item in re.findall(_STRING, cell)]
    return cell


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
