"""A run's checkpoints as folders: their names, their scores, and which of them stay."""

import itertools
import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from isograd.disk import discard, publish, write_whole

DESCRIPTION = "model"  # a transformers folder without weights

_NAME = re.compile(r"step-(\d+)(?:-(\d+))?")
_DAMAGED, _SCORE = "DAMAGED", "score.json"


@dataclass(frozen=True)
class Score:
    metric: str
    lowest_is_best: bool
    value: float

    def beats(self, other: "Score | None") -> bool:
        return other is None or (self.value < other.value if self.lowest_is_best else self.value > other.value)


def step_of(checkpoint: Path) -> int:
    return _order(checkpoint)[0]


class CheckpointStore:
    def __init__(self, root: Path) -> None:
        self.root = root

    def newest_first(self) -> list[Path]:
        found = [path for path in self.root.glob("step-*") if _NAME.fullmatch(path.name) and path.is_dir()]
        return sorted(found, key=_order, reverse=True)

    def add(self, partial: Path, step: int) -> None:
        """A damaged checkpoint of the same step keeps its name."""
        names = (f"step-{step:08}{f'-{number}' * (number > 1)}" for number in itertools.count(1))
        publish(partial, next(path for name in names if not (path := self.root / name).exists()))

    def mark(self, checkpoint: Path, damage: str | None) -> None:
        """A checkpoint that is marked as damaged is neither counted nor deleted."""
        if damage is None:
            (checkpoint / _DAMAGED).unlink(missing_ok=True)
        else:
            write_whole(checkpoint / _DAMAGED, f"{damage}\n")

    def score_newest(self, score: Score) -> None:
        write_whole(self._sound()[0] / _SCORE, json.dumps(asdict(score)))

    def best(self, metric: str | None = None, lowest_is_best: bool = False) -> tuple[Path, Score] | None:
        """The earliest of equals. Without a metric, by the one that was scored last."""
        scores = {path: score for path in reversed(self._sound()) if (score := _read_score(path))}
        if metric is None and scores:
            *_, last = scores.values()
            metric, lowest_is_best = last.metric, last.lowest_is_best
        best = None
        for path, score in scores.items():
            turned = Score(score.metric, lowest_is_best, score.value)
            if score.metric == metric and turned.beats(best[1] if best else None):
                best = (path, turned)
        return best

    def prune(self, keep: int | None, metric: str | None, lowest_is_best: bool) -> None:
        """Without a metric, the best that an earlier attempt has found still stays."""
        best = self.best(metric, lowest_is_best)
        for checkpoint in self._sound()[keep:] if keep else ():
            if best is None or checkpoint != best[0]:
                discard(checkpoint)

    def _sound(self) -> list[Path]:
        return [path for path in self.newest_first() if not (path / _DAMAGED).exists()]


def _order(checkpoint: Path) -> tuple[int, int]:
    name = _NAME.fullmatch(checkpoint.name)
    assert name is not None
    return int(name[1]), int(name[2] or 1)


def _read_score(checkpoint: Path) -> Score | None:
    try:
        score = Score(**json.loads((checkpoint / _SCORE).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError, RecursionError):
        return None
    return score if isinstance(score.value, int | float) else None
