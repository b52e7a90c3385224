"""Walk one rank's rows of the logit matrix, a tile at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from isograd.losses.candidates import Pairing

# Rows and columns. A CPU tile must stay in cache; an accelerator's must outlast a kernel launch.
CPU_TILE = (1024, 2048)
ACCELERATOR_TILE = (4096, 8192)
_ROWS_AT_ONCE = 8192


class Tile(NamedTuple):
    rows: slice
    columns: slice
    logits: Tensor
    scratch: Tensor  # shaped like `logits`


def negative_logit_tiles(a: Tensor, b: Tensor, scale: Tensor, pairing: Pairing) -> Iterator[Tile]:
    """Tiles of `scale * a @ b.T`, with -inf where a row meets its positive, or a column that shares an id with it.

    All tiles share two buffers, which the caller may overwrite.
    """
    height, width = CPU_TILE if a.device.type == "cpu" else ACCELERATOR_TILE
    buffers = a.new_empty(2, min(height, len(a)) * min(width, len(b)))
    for top in range(0, len(a), height):
        rows = slice(top, top + height)
        scaled = a[rows] * scale
        for left in range(0, len(b), width):
            columns = slice(left, left + width)
            shape = (len(scaled), len(b[columns]))
            logits, scratch = (buffer[: shape[0] * shape[1]].view(shape) for buffer in buffers)
            torch.mm(scaled, b[columns].T, out=logits)
            logits.diagonal(pairing.own.start + top - left).fill_(-torch.inf)
            if pairing.ids is not None:
                logits.masked_fill_(_share_an_id(pairing.ids[pairing.own][rows], pairing.ids[columns]), -torch.inf)
            yield Tile(rows, columns, logits, scratch)


def _share_an_id(row_ids: Tensor, column_ids: Tensor) -> Tensor:
    shared = torch.zeros(len(row_ids), len(column_ids), dtype=torch.bool, device=row_ids.device)
    for of_rows in row_ids.clamp(min=-1).T:
        for of_columns in column_ids.masked_fill(column_ids < 0, -2).T:
            shared |= of_rows[:, None] == of_columns
    return shared


def row_products(a: Tensor, b: Tensor) -> Tensor:
    """The dot product of each pair of rows, with no temporary of their size."""
    if len(a) <= _ROWS_AT_ONCE:
        return (a * b).sum(1)  # autocast would lower `vecdot`
    return torch.cat([*map(row_products, a.split(_ROWS_AT_ONCE), b.split(_ROWS_AT_ONCE))])
