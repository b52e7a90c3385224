"""One rank's share of a batch, as its towers' inputs."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from isograd.data.captions import CaptionTransform
from isograd.data.randomness import derive_key
from isograd.data.rows import Rows
from isograd.data.samples import Sample, SampleReader, Skipped
from isograd.data.sources import Image, Source
from isograd.data.transforms import ImageTransform

_NO_ID = -1


@dataclass(frozen=True)
class PairBatch:
    """`texts` holds the anchors, if there are no images; then the captions or positives; then the negatives."""

    images: Rows | None
    texts: Rows
    size: int  # how many samples
    matches: int  # how many captions or positives
    samples: list[Sample]  # without their pixels, and only in evaluation: they outweigh a small model's inputs
    skipped: list[Skipped]
    ids: Tensor | None = None  # by which false negatives are known
    negative_ids: Tensor | None = None

    def split(self, images: Tensor | None, texts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From a value for each image and text: those of the queries, of their matches, and of the negatives."""
        if images is not None and len(texts) == self.matches:  # a split's backward pass would copy them all
            return images, texts, texts.new_zeros(0, *texts.shape[1:])
        anchors = self.size if images is None else 0
        first, second, negatives = texts.split([anchors, self.matches, len(texts) - anchors - self.matches])
        return first if images is None else images, second, negatives

    def pin_memory(self) -> Self:
        return dataclasses.replace(self, images=self.images and self.images.pin_memory(), texts=self.texts.pin_memory())


@dataclass(frozen=True)
class PairTransform:
    images: ImageTransform | None
    captions: CaptionTransform
    seed: int
    text_has_dropout: bool
    mask_same_text: bool
    mask_same_label: bool

    def __call__(self, source: Source, indices: np.ndarray, epochs: np.ndarray | None) -> PairBatch:
        """`epochs` is None in evaluation, which has neither augmentation nor dropout."""
        canvas = _Canvas(self.images, len(indices)) if self.images else None
        samples, skipped = SampleReader(self.seed, canvas)(source, indices, epochs)
        anchors = [(sample.index, "anchor", sample.anchor) for sample in samples if sample.anchor is not None]
        others = [
            (sample.index, "positive", text)
            for role in ("texts", "negatives")
            for sample in samples
            for text in getattr(sample, role)
        ]
        owners, roles, texts = zip(*anchors, *others, strict=True) if samples else ((), (), ())
        # A text's dropout is keyed by its sample, and by itself where a sample has several.
        keys = owners if self.images else [derive_key(*part) for part in zip(owners, roles, texts, strict=True)]
        # Under dropout each copy of a text is owed its own mask.
        merge = epochs is None or not self.text_has_dropout
        rows = self.captions(texts, np.array(keys, np.int64), merge, roles)
        ids = self._ids(source, samples) if epochs is not None and (self.mask_same_text or self.mask_same_label) else ()
        images, matches = canvas.rows(samples) if canvas else None, sum(len(sample.texts) for sample in samples)
        return PairBatch(images, rows, len(samples), matches, samples if epochs is None else [], skipped, *ids)

    def _ids(self, source: Any, samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
        def of_text(text: str) -> int:
            return derive_key("text", text) if self.mask_same_text else _NO_ID

        ids = []
        for sample in samples:
            if self.mask_same_text:
                query = (
                    of_text(sample.anchor) if sample.anchor else derive_key("image", source.image_name(sample.index))
                )
                ids += [query, of_text(sample.texts[0])]
            if self.mask_same_label:
                ids.append(_NO_ID if (label := source.label_name(sample.index)) is None else derive_key("label", label))
        width = 2 * self.mask_same_text + self.mask_same_label
        negative_ids = [of_text(text) for sample in samples for text in sample.negatives]
        return torch.tensor(ids, dtype=torch.long).view(-1, width), torch.tensor(negative_ids, dtype=torch.long)


class _Canvas:
    """Each image goes straight into the batch's one array."""

    def __init__(self, transform: ImageTransform, most: int) -> None:
        self._transform = transform
        self._pixels = np.zeros((max(1, most), 3, transform.side, transform.side), np.uint8)
        self._free = iter(self._pixels.transpose(0, 2, 3, 1))

    def __call__(self, image: Image, index: int, epoch: int | None) -> None:
        pixels = self._transform(image, index, epoch)  # first, as a bad sample gets no row
        next(self._free)[:] = pixels

    def rows(self, samples: Sequence[Sample]) -> Rows:
        pixels = torch.from_numpy(self._pixels[: max(1, len(samples))])
        return Rows({"pixels": pixels}, np.array([sample.index for sample in samples], np.int64))
