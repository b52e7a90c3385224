"""Running sums over tokens, passes and ranks."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from isograd.comm import world_size
from isograd.parallel.layout import Layout


class Sums:
    def __init__(self, names: Sequence[str], layout: Layout, device: torch.device) -> None:
        self._counts = layout.tensor_rank == 0  # its neighbours have the same tokens
        self._names = names
        self._totals = torch.zeros(len(names), dtype=torch.float64, device=device)

    def add(self, **values: Tensor) -> None:
        for name, value in values.items() if self._counts else ():
            self._totals[self._names.index(name)] += value.detach().sum(dtype=torch.float64)

    def over_ranks(self) -> dict[str, Tensor]:
        """Collective."""
        if world_size() > 1:
            dist.all_reduce(self._totals)
        return dict(zip(self._names, self._totals, strict=True))
