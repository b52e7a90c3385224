"""Each rank has decoded some rows. Hand each to the ranks that the step's plan gives it to."""

import dataclasses
import logging
from dataclasses import dataclass
from typing import Any

import torch

from isograd.comm import gather_objects, rank, world_size
from isograd.comm.objects import exchange_objects
from isograd.config.layouts import context_sizes
from isograd.config.schema import Config
from isograd.data.chat.encoding import Row
from isograd.data.chat.parts import PIXELS
from isograd.data.chat.shares import Share
from isograd.errors import Halt
from isograd.parallel.layout import Layout
from isograd.parallel.planner import Plan, Planner

_TOKENS_PER_PASS = {"cpu": 512, "cuda": 8192}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dealt:
    """Only `rows` differs between ranks. Rows are numbered through the global batch."""

    rows: dict[int, Row]
    plan: Plan
    lengths: list[int]
    trained_tokens: int = 0
    rewards: tuple[float, ...] = ()
    truncated: int = 0


class Dealer:
    def __init__(self, config: Config, text_config: Any, layout: Layout, device: torch.device) -> None:
        self._layout = layout
        self._parallelism = own = config.parallelism
        self._heads = getattr(text_config, "num_attention_heads", 1)
        sizes = context_sizes(own, self._heads)
        self._widest = sizes[-1]
        # LongRoPE chooses its frequencies by the longest row in the batch.
        alone = "longrope" in str(getattr(text_config, "rope_parameters", None))
        self.planner = Planner(
            layout.data_size,
            config.train.micro_batch_tokens or _TOKENS_PER_PASS[device.type],
            1 if alone else rows if isinstance(rows := config.train.micro_batch_size, int) else None,
            12 * text_config.hidden_size,
            [size for size in sizes if size <= layout.data_size],
            own.max_tokens_per_rank,
        )
        if (widest := self.planner.group_sizes[-1]) < self._widest:
            log.warning(
                "There are ranks for groups of only %d, with parallelism.max_cp=%d. So a rank may get up to %d tokens.",
                widest,
                own.max_cp,
                (own.max_tokens_per_rank or 0) * self._widest // widest,
            )

    def deal(self, share: Share) -> Dealt:
        """Collective, in four calls however many rows there are."""
        facts = [(len(row), row.trained) for row in share.rows]
        longest = max(zip(map(len, share.rows), share.origins, strict=True), default=(0, ""))
        gathered = gather_objects((facts, longest, share.rewards, len(share.truncated)))
        by_rank, longest_by_rank, rewards, truncated = zip(*gathered, strict=True)
        self._require_fitting(*max(longest_by_rank))
        lengths = [length for own in by_rank for length, _ in own]
        plan = self.planner.plan(lengths)
        own = dict(enumerate(share.rows, sum(map(len, by_rank[: rank()]))))
        outgoing = [
            {
                n: _without_pixels(own[n]) if stage else own[n]
                for one in plan.passes[place]
                for n in one.rows
                if n in own
            }
            for stage, place in map(self._layout.place_of, range(world_size()))
        ]
        rows = {number: row for received in exchange_objects(outgoing) for number, row in received.items()}
        trained_tokens = sum(trained for own in by_rank for _, trained in own)
        return Dealt(rows, plan, lengths, trained_tokens, tuple(r for own in rewards for r in own), sum(truncated))

    def _require_fitting(self, length: int, origin: str) -> None:
        own = self._parallelism
        if own.max_tokens_per_rank is None or length <= own.max_tokens_per_rank * self._widest:
            return
        wider = context_sizes(dataclasses.replace(own, cp=1, max_cp=self._heads), self._heads)
        settings = [f"max_tokens_per_rank={-(-length // self._widest)}"]
        key = "cp" if own.cp > 1 else "max_cp"
        settings += [f"{key}={size}" for size in wider if size * own.max_tokens_per_rank >= length][:1]
        raise Halt(
            f"{origin} has {length} tokens, and a context group of {self._widest} holds "
            f"{own.max_tokens_per_rank * self._widest}. It fits with parallelism.{' or parallelism.'.join(settings)}."
        )


def _without_pixels(row: Row) -> Row:
    return dataclasses.replace(row, media={name: v for name, v in row.media.items() if name not in PIXELS.values()})
