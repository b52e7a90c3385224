"""Read and transform one rank's share of a batch of pairs."""

import dataclasses
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from isograd.data.captions import CaptionTransform
from isograd.data.rows import Rows
from isograd.data.sources import PairSource
from isograd.data.transforms import ImageTransform


@dataclass(frozen=True)
class PairBatch:
    images: Rows
    texts: Rows

    def pin_memory(self) -> Self:
        return dataclasses.replace(self, images=self.images.pin_memory(), texts=self.texts.pin_memory())


@dataclass(frozen=True)
class PairTransform:
    images: ImageTransform
    captions: CaptionTransform
    text_has_dropout: bool

    def __call__(self, source: PairSource, samples: NDArray[np.int64], epoch: int | None) -> PairBatch:
        """`epoch` is None in evaluation, which has neither augmentation nor dropout."""
        pixels = self.images(source, samples, epoch)
        if len(samples) == 0:
            pixels = np.zeros((1, *pixels.shape[1:]), np.uint8)
        captions = [source.caption(sample) for sample in samples.tolist()]
        # Under dropout each copy of a caption is owed its own mask.
        texts = self.captions(captions, samples, merge_repeats=epoch is None or not self.text_has_dropout)
        return PairBatch(Rows({"pixels": torch.from_numpy(pixels)}, samples), texts)
