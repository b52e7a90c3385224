"""One tower's inputs on one rank, and their division into micro-batches."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


class MicroBatch(NamedTuple):
    inputs: dict[str, Tensor]
    size: int  # 0 for a filler, whose one row is run and thrown away
    first_sample: int


@dataclass(frozen=True)
class Rows:
    inputs: dict[str, Tensor]  # at least one row, to serve as the filler of an empty share
    samples: NDArray[np.int64]  # the first sample behind each real row
    lengths: NDArray[np.int64] | None = None  # ascending; columns beyond a row's length do not affect it
    row_of_sample: Tensor | None = None  # None: row i is sample i

    def count_micro_batches(self, size: int | None) -> int:
        return -(-len(self.samples) // (size or max(1, len(self.samples))))

    def micro_batches(self, size: int | None, count: int) -> list[MicroBatch]:
        """`count` micro-batches: fillers, then the real rows in order. The last is the costliest."""
        size = size or max(1, len(self.samples))
        stops = range(len(self.samples), 0, -size)[::-1]
        filler = MicroBatch(self._slice(0, 1), 0, -1)
        real = [
            MicroBatch(self._slice(start, stop), stop - start, int(self.samples[start]))
            for start, stop in zip([0, *stops], stops, strict=False)
        ]
        return [filler] * (count - len(real)) + real

    def per_sample(self, values: Tensor) -> Tensor:
        """From one value per row to one per sample, in the samples' order."""
        if self.row_of_sample is None:
            return values
        return values.index_select(0, self.row_of_sample.to(values.device, non_blocking=True))

    def per_row(self, values: Tensor) -> Tensor:
        """From one value per sample to their sum for each row: the transpose of `per_sample`."""
        if self.row_of_sample is None:
            return values
        places = self.row_of_sample.to(values.device, non_blocking=True)
        return values.new_zeros(len(self.samples), *values.shape[1:]).index_add_(0, places, values)

    def pin_memory(self) -> Self:
        return dataclasses.replace(
            self,
            inputs={name: tensor.pin_memory() for name, tensor in self.inputs.items()},
            row_of_sample=None if self.row_of_sample is None else self.row_of_sample.pin_memory(),
        )

    def _slice(self, start: int, stop: int) -> dict[str, Tensor]:
        width = None if self.lengths is None else int(self.lengths[stop - 1])
        return {name: tensor[start:stop, :width] for name, tensor in self.inputs.items()}
