"""The inputs of some columns of a batch of rows, for a model that is split by stage or by position."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from isograd.data.chat.encoding import Row
from isograd.data.chat.positions import frames_of, grid_positions, has_grids

PIXELS = {1: "pixel_values", 2: "pixel_values_videos"}  # by token type


def part_inputs(rows: Sequence[Row], length: int, columns: slice, pad_id: int, merge_size: int) -> dict[str, Tensor]:
    """Qwen3-VL sees each frame on its own, so only the frames that reach into `columns` are given."""
    ids = np.stack([np.pad(row.ids, (0, length - len(row)), constant_values=pad_id) for row in rows])
    positions = np.tile(np.arange(length), (len(rows), 1))
    if any(map(has_grids, rows)):
        positions = np.stack([grid_positions(row, length, merge_size) for row in rows], axis=1)
    inputs = {"input_ids": ids[:, columns], "position_ids": positions[..., columns]}
    is_visual, patches, grids, features, seen = np.zeros(ids.shape, bool), [], [], [], 0
    for number, row in enumerate(rows):
        used = dict.fromkeys(PIXELS.values(), 0)
        for start, height, width in frames_of(row, merge_size):
            name, tokens = PIXELS[row.token_inputs["mm_token_type_ids"][start]], height * width
            used[name] += tokens * merge_size**2
            inside = np.arange(max(start, columns.start), min(start + tokens, columns.stop))
            if len(inside) and name in row.media:
                is_visual[number, inside] = True
                patches.append(row.media[name][used[name] - tokens * merge_size**2 : used[name]])
                grids.append((1, height * merge_size, width * merge_size))
                features.append(seen + inside - start)
                seen += tokens
    if patches:
        inputs |= {"pixel_values": np.concatenate(patches), "grids": np.array(grids)}
        inputs |= {"features": np.concatenate(features), "is_visual": is_visual[:, columns]}
    return {name: torch.from_numpy(np.ascontiguousarray(values)) for name, values in inputs.items()}
