"""Read the lines of a text file in the encodings that people save."""

import codecs
import logging
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from isograd.errors import IsogradError

MAX_LINE_CHARACTERS = 2**20

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_BINARY_KINDS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "gzip-compressed",
}
_UNDECODED = re.compile("[\udc80-\udcff]")  # what "surrogateescape" leaves of a bad byte
_DECODED_NON_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")

log = logging.getLogger(__name__)


def read_lines(file: Path, longest: int = MAX_LINE_CHARACTERS) -> Iterator[str]:
    """Lines with their endings. UTF-8, UTF-16, UTF-32 or, with a notice, Windows-1252."""
    try:
        encoding = _encoding_of(file)
        with file.open(encoding=encoding, errors="surrogateescape", newline="") as stream:
            for number, line in enumerate(iter(partial(stream.readline, longest + 1), ""), 1):
                if len(line) > longest:
                    raise IsogradError(f"{file}, line {number} is over {longest:,} characters long.")
                if "\0" in line:
                    raise IsogradError(f"{file}, line {number} holds a NUL byte. The file is binary or damaged.")
                if not line.isascii() and _UNDECODED.search(line):
                    raise IsogradError(f"{file}, line {number} is not valid {encoding} text. Save it as UTF-8.")
                yield line.lstrip("\ufeff")  # joined files keep their marks
    except (OSError, UnicodeError) as error:
        raise IsogradError(f"{file} cannot be read: {error}.") from error


def _encoding_of(file: Path) -> str:
    with file.open("rb") as stream:
        head = stream.read(4096)
    for magic, kind in _BINARY_KINDS.items():
        if head.startswith(magic):
            raise IsogradError(f"{file} is {kind}, not text. Save it as a plain CSV or JSON Lines.")
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if len(head) > 3 and head[:4].count(0) == 2 and head[0] != head[1]:
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    if b"\0" in head:
        return "utf-8"  # binary, so its first lines will be refused without a scan
    with file.open(encoding="utf-8", errors="surrogateescape") as stream:
        undecoded = False
        while chunk := stream.read(2**16):
            if not chunk.isascii():
                if not _UNDECODED.search(chunk) or _is_mostly_utf8(chunk):
                    return "utf-8"  # any bad byte is then damage, and is reported with its line
                undecoded = True
                break
    if undecoded:
        log.warning("%s is not UTF-8, and is read as Windows-1252. If that is wrong, save it as UTF-8.", file)
    return "cp1252" if undecoded else "utf-8"


def _is_mostly_utf8(text: str) -> bool:
    return 4 * len(_DECODED_NON_ASCII.findall(text)) >= len(_UNDECODED.findall(text))
