"""Each rank has decoded some rows. Hand each to the ranks that the step's plan gives it to."""

from dataclasses import dataclass

from isograd.comm import gather_objects, rank
from isograd.comm.objects import exchange_objects
from isograd.data.chat.encoding import Row
from isograd.data.chat.shares import Share
from isograd.parallel.planner import Plan, Planner


@dataclass(frozen=True)
class Dealt:
    """Only `rows` differs between ranks. Rows are numbered through the global batch."""

    rows: dict[int, Row]
    plan: Plan
    lengths: list[int]
    trained_tokens: int
    rewards: list[float]
    truncated: int


def deal(share: Share, planner: Planner) -> Dealt:
    """Collective, in four calls however many rows there are."""
    facts = [(len(row), row.trained, bool(row.media)) for row in share.rows]
    by_rank, rewards, truncated = zip(*gather_objects((facts, share.rewards, len(share.truncated))), strict=True)
    facts = [fact for own in by_rank for fact in own]
    lengths = [length for length, _, _ in facts]
    plan = planner.plan(lengths, {number for number, (_, _, has_media) in enumerate(facts) if has_media})
    own = dict(enumerate(share.rows, sum(map(len, by_rank[: rank()]))))
    outgoing = [{row: own[row] for one in passes for row in one.rows if row in own} for passes in plan.passes]
    rows = {number: row for received in exchange_objects(outgoing) for number, row in received.items()}
    trained_tokens = sum(trained for _, trained, _ in facts)
    return Dealt(rows, plan, lengths, trained_tokens, [reward for own in rewards for reward in own], sum(truncated))
