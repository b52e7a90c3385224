"""Which ranks run which sequences of a step, and in which passes. Pure, so every rank finds the same plan."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_PADDING_SHARE = 8  # a pass may spend one part in this many of its budget on padding


class Pass(NamedTuple):
    """Run by the ranks from `first` to `first + size - 1` together, each on a part of every row."""

    rows: tuple[int, ...]  # the longest first. None: the pass only keeps this rank in step with others
    first: int
    size: int


class Plan(NamedTuple):
    passes: list[list[Pass]]  # by rank. A shared pass has the same place in the list of each of its ranks
    costs: list[float]  # by rank

    @property
    def imbalance(self) -> float:
        """The busiest rank's cost over the mean."""
        return max(self.costs) * len(self.costs) / (sum(self.costs) or 1.0)


@dataclass(frozen=True)
class Planner:
    ranks: int
    tokens_per_pass: int  # on one rank, with padding. A longer row runs alone
    rows_per_pass: int | None = None
    attention_length: float = 8192.0  # at which a row's attention costs as much as all else
    group_sizes: Sequence[int] = (1,)  # rising. Groups are runs of ranks that start at a multiple of their size
    max_tokens_per_rank: int | None = None

    def cost(self, length: int) -> float:
        return length * (1 + length / self.attention_length)

    def group_size(self, length: int) -> int:
        """The smallest that fits, or else the largest."""
        for size in self.group_sizes:
            if self.max_tokens_per_rank is None or length <= size * self.max_tokens_per_rank:
                return size
        return self.group_sizes[-1]

    def plan(self, lengths: Sequence[int]) -> Plan:
        """The widest groups are filled first, each row going, longest first, to the group with the least to do."""
        by_size: dict[int, list[int]] = {size: [] for size in reversed(self.group_sizes)}
        for row in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
            by_size[self.group_size(lengths[row])].append(row)
        costs, passes = [0.0] * self.ranks, [list[Pass]() for _ in range(self.ranks)]
        for size, rows in by_size.items():
            if not rows:
                continue
            groups = [(max(costs[first : first + size]), first) for first in range(0, self.ranks - size + 1, size)]
            heapq.heapify(groups)
            dealt: dict[int, list[int]] = {}
            for row in rows:
                busiest, first = groups[0]
                heapq.heapreplace(groups, (busiest + self.cost(lengths[row]) / size, first))
                dealt.setdefault(first, []).append(row)
            for first, own in dealt.items():
                cut = self._cut(own, lengths, size)
                shared, cost = [Pass(part, first, size) for part in cut], sum(self.cost(lengths[row]) for row in own)
                place = max(map(len, passes[first : first + size]))
                for rank in range(first, first + size):
                    passes[rank] += [Pass((), rank, 1)] * (place - len(passes[rank])) + shared
                    costs[rank] += cost / size
        return Plan(passes, costs)

    def _cut(self, rows: list[int], lengths: Sequence[int], size: int) -> list[tuple[int, ...]]:
        budget = min(self.tokens_per_pass, self.max_tokens_per_rank or self.tokens_per_pass) * size
        parts: list[list[int]] = []
        padding = 0
        for row in rows:
            if parts:
                longest, count = lengths[parts[-1][0]], len(parts[-1]) + 1
                padding += longest - lengths[row]
                fits = count * -(-longest // size) * size <= budget and count <= (self.rows_per_pass or count)
                if fits and padding <= budget // _PADDING_SHARE:
                    parts[-1].append(row)
                    continue
            parts.append([row])
            padding = 0
        return list(map(tuple, parts))
