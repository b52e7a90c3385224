"""Sources of rollout records: a list, or a user's files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from isograd.data.chat.records import task_means
from isograd.data.formats.rollouts import decode_record
from isograd.data.index import Index
from isograd.data.sources import BadSample, RolloutSource


class Rollouts(RolloutSource):
    """Records in memory. Their images and videos lie in `root`."""

    def __init__(self, records: Sequence[Mapping[str, Any]], root: str | Path = ".") -> None:
        self._records = records
        self._root = Path(root).absolute()
        self._means = task_means(records)

    def __len__(self) -> int:
        return len(self._records)

    def record(self, index: int) -> Mapping[str, Any]:
        return self._records[index]

    def task_mean(self, index: int) -> float | None:
        return self._means[index]

    def media_root(self, index: int) -> Path:
        return self._root


class RolloutFiles(RolloutSource):
    def __init__(self, index: Index, files: Sequence[Path]) -> None:
        self._index = index
        self._files = files
        tasks = index.column("label").fill_null("").combine_chunks().dictionary_encode().indices.to_numpy()
        values = index.column("value").to_numpy()
        known = ~np.isnan(values)
        with np.errstate(invalid="ignore"):
            self._means = (np.bincount(tasks, np.where(known, values, 0)) / np.bincount(tasks, known))[tasks]

    def __len__(self) -> int:
        return len(self._index)

    def record(self, index: int) -> Mapping[str, Any]:
        if problem := self._index.cell("problem", index):
            raise BadSample(problem)
        return decode_record(self._index.cell("texts", index)[0])

    def task_mean(self, index: int) -> float | None:
        return None if np.isnan(mean := self._means[index]) else float(mean)

    def media_root(self, index: int) -> Path:
        return self._files[self._index.cell("part", index)].parent

    def origin(self, index: int) -> tuple[str, int]:
        return str(self._files[self._index.cell("part", index)]), self._index.cell("line", index)

    def fingerprint(self) -> str:
        return self._index.facts.digest
