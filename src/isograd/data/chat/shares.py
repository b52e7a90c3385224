"""Encode some of a source's records, and set the bad ones aside."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from isograd.config.schema import MediaConfig
from isograd.data.chat.encoding import ChatEncoder, Encoded, Limits, Row
from isograd.data.chat.media import Access
from isograd.data.chat.records import Rollout, naming, parse_record
from isograd.data.samples import Skipped
from isograd.data.sources import BadSample, RolloutSource


@dataclass(frozen=True)
class Share:
    rows: list[Row] = field(default_factory=list)
    origins: list[str] = field(default_factory=list)  # of each row, for messages
    rewards: list[float] = field(default_factory=list)  # of the records that have one, or scores
    truncated: list[int] = field(default_factory=list)  # the records that lost a trained token
    skipped: list[Skipped] = field(default_factory=list)


@dataclass(frozen=True)
class RolloutReader:
    encoder: ChatEncoder
    max_length: int
    media: MediaConfig

    def read(self, source: RolloutSource, index: int, needs_advantages: bool) -> tuple[Rollout, Encoded]:
        """Raises `BadSample`."""
        media = self.media
        access = Access(Path(media.root or source.media_root(index)), media.allow_outside, media.allow_remote)
        limits = Limits(self.max_length, media.max_pixels, media.max_frames)
        with naming(record := source.record(index)):
            encoded = self.encoder.encode(rollout := parse_record(record), source.task_mean(index), limits, access)
            if not encoded.rows:
                raise BadSample(f"it has nothing to train within data.max_length={self.max_length}")
            for span in (span for row in encoded.rows for span in row.spans):
                if needs_advantages and span.advantage is None:
                    raise BadSample(f"message {span.message} has no advantage and no score, and there is no reward")
        return rollout, encoded

    def share(self, source: RolloutSource, indices: Iterable[int], needs_advantages: bool) -> Share:
        share = Share()
        for index in map(int, indices):
            try:
                rollout, encoded = self.read(source, index, needs_advantages)
            except BadSample as error:
                share.skipped.append(Skipped(index, *source.origin(index), str(error)))
                continue
            share.rows.extend(encoded.rows)
            name = "the record" if rollout.name is None else f"record {rollout.name!r:.100}"
            share.origins.extend([str(Skipped(index, *source.origin(index), name))] * len(encoded.rows))
            if (reward := rollout.value if rollout.reward is None else rollout.reward) is not None:
                share.rewards.append(reward)
            if encoded.truncated:
                share.truncated.append(index)
        return share
