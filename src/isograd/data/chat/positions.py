"""Qwen3-VL's positions, which count time, height and width within an image or a frame."""

from collections.abc import Iterator

import numpy as np

from isograd.data.chat.encoding import Row

_GRIDS = {1: "image_grid_thw", 2: "video_grid_thw"}  # by token type


def has_grids(row: Row) -> bool:
    return any(name in row.media for name in _GRIDS.values())


def grid_positions(row: Row, length: int, merge_size: int) -> np.ndarray:
    """[3, length]. Padding counts on as text does."""
    positions, place, position = np.empty((3, length), np.int64), 0, 0
    for start, height, width in frames_of(row, merge_size):
        positions[:, place:start] = np.arange(position, position + start - place)
        position += start - place
        place = start + height * width
        positions[:, start:place] = position + np.indices((1, height, width)).reshape(3, -1)
        position += max(height, width)
    positions[:, place:] = np.arange(position, position + length - place)
    return positions


def frames_of(row: Row, merge_size: int) -> Iterator[tuple[int, int, int]]:
    """Where each image or frame starts in the row, and its height and width in tokens."""
    if not has_grids(row):
        return
    kinds = row.token_inputs["mm_token_type_ids"]
    sizes = {
        kind: iter(np.repeat(grid[:, 1:] // merge_size, grid[:, 0], axis=0).tolist())
        for kind, name in _GRIDS.items()
        if (grid := row.media.get(name)) is not None
    }
    for start in np.flatnonzero((kinds != 0) & (np.diff(kinds, prepend=0) != 0)).tolist():
        height, width = next(sizes[kinds[start]])
        yield start, height, width
