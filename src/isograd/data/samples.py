"""Read samples from a source, and set the bad ones aside."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from isograd.data.randomness import derive_key
from isograd.data.sources import BadSample, Image, Source
from isograd.errors import IsogradError


class Skipped(NamedTuple):
    sample: int
    file: str | None
    line: int | None
    reason: str

    def __str__(self) -> str:
        place = f"{self.file}, line {self.line}" if self.line else self.file or f"Sample {self.sample}"
        return f"{place}: {self.reason}"


@dataclass(slots=True)
class Sample:
    index: int
    texts: Sequence[str]  # captions or positives; in training, the one of this epoch
    pixels: Image | None  # [side, side, 3]
    anchor: str | None
    negatives: Sequence[str]


@dataclass(frozen=True)
class SampleReader:
    seed: int
    to_pixels: Callable[[Image, int, int | None], Image | None] | None  # given an index and an epoch too. None: texts

    def __call__(
        self, source: Source, indices: Sequence[int] | np.ndarray, epochs: Sequence[int] | np.ndarray | None
    ) -> tuple[list[Sample], list[Skipped]]:
        """`epochs` is None in evaluation, which keeps all texts and has no augmentation."""
        samples, skipped = [], []
        of_each = [None] * len(indices) if epochs is None else np.asarray(epochs).tolist()
        for index, epoch in zip(np.asarray(indices).tolist(), of_each, strict=True):
            try:
                samples.append(self._read(source, index, epoch))
            except BadSample as error:
                skipped.append(Skipped(index, *source.origin(index), str(error)))
        return samples, skipped

    def _read(self, source: Any, index: int, epoch: int | None) -> Sample:
        if not (texts := _not_blank(source.texts(index), index)):
            raise BadSample(f"it has no {'caption' if self.to_pixels else 'positive'}")
        if epoch is not None and len(texts) > 1:
            texts = [texts[derive_key(self.seed, "text", epoch, index) % len(texts)]]
        if self.to_pixels is not None:
            return Sample(index, texts, self.to_pixels(source.image(index), index, epoch), None, ())
        if not _not_blank([anchor := source.anchor(index)], index):
            raise BadSample("it has no anchor")
        return Sample(index, texts, None, anchor, _not_blank(source.negatives(index), index))


def _not_blank(texts: Sequence[str], index: int) -> list[str]:
    try:
        if not isinstance(texts, str):
            return list(filter(str.strip, texts))
    except TypeError:
        pass
    raise IsogradError(f"The reader gave {texts!r:.80} for sample {index}. Texts must be a list of strings.")
