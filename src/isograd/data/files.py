"""A user's own data: a table of image paths and captions."""

import contextlib
import hashlib
import itertools
from pathlib import Path

import pyarrow as pa

from isograd.config.schema import ColumnsConfig, DataConfig
from isograd.data.decoding import UnreadableImage, decode_image
from isograd.data.sources import Image, PairSource, Splits, spread
from isograd.data.tables import read_columns
from isograd.errors import IsogradError

_ROWS_PER_CHUNK = 2**16
_PATHS_CHECKED_AT_START = 2000  # all of a large table's would take hours on a network file system
_BYTES_IN_FINGERPRINT = 2**20
_SCHEMA = pa.schema({"line": pa.int64(), "image": pa.large_string(), "text": pa.large_string()})


def read_files(config: DataConfig) -> Splits:
    return Splits(*(PairTable(Path(path), config.columns) for path in (config.path, config.eval_path) if path))


class PairTable(PairSource):
    """Held in Arrow buffers, which forked loader workers share. Python strings would be copied as they are read."""

    def __init__(self, file: Path, columns: ColumnsConfig) -> None:
        if not file.is_file():
            raise IsogradError(f"{file} is not a file. Give the CSV that lists the images and captions.")
        self._file = file
        rows = read_columns(file, {"data.columns.image": columns.image, "data.columns.text": columns.text})
        chunks = []
        while chunk := [self._checked(line, *cells) for line, cells in itertools.islice(rows, _ROWS_PER_CHUNK)]:
            chunks.append(pa.record_batch(list(zip(*chunk, strict=True)), schema=_SCHEMA))
        if not chunks:
            raise IsogradError(f"{file} has a header but no rows.")
        self._lines, self._images, self._captions = pa.Table.from_batches(chunks).columns
        for index in spread(len(self), _PATHS_CHECKED_AT_START):
            self._locate(index)

    def __len__(self) -> int:
        return len(self._lines)

    def image(self, index: int) -> Image:
        path = self._locate(index)
        try:
            return decode_image(path)
        except UnreadableImage as error:
            raise IsogradError(f"{self._file}, line {self._lines[index]}: {path} {error}.") from error

    def caption(self, index: int) -> str:
        return self._captions[index].as_py()

    def image_name(self, index: int) -> str:
        return self._images[index].as_py()

    def fingerprint(self) -> str:
        """Of every row, and of the bytes of the images that were checked at start."""
        digest = hashlib.sha256()
        for column in (self._images, self._captions):
            for chunk in column.chunks:
                digest.update("\0".join([*chunk.to_pylist(), ""]).encode())
        for index in spread(len(self), _PATHS_CHECKED_AT_START):
            with contextlib.suppress(OSError), self._locate(index).open("rb") as stream:  # its step will say why
                digest.update(stream.read(_BYTES_IN_FINGERPRINT))
        return digest.hexdigest()

    def _checked(self, line: int, image: str, text: str) -> tuple[int, str, str]:
        if not image or not text:
            raise IsogradError(f"{self._file}, line {line} has no {'caption' if image else 'image path'}.")
        return line, image, text.replace("\r\n", "\n")

    def _locate(self, index: int) -> Path:
        name = self.image_name(index)
        try:
            for spelling in (name, name.replace("\\", "/")):  # a table written on Windows
                if (path := self._file.parent / spelling).is_file():
                    return path
            reason = "does not exist. Paths are relative to the table"
        except OSError as error:
            reason = f"cannot be opened: {error.strerror}"
        raise IsogradError(f"{self._file}, line {self._lines[index]}: the image {name[:300]} {reason}.")
