"""Evaluate on every held-out sample exactly once, however many ranks share the work."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from isograd.comm import gather
from isograd.comm.groups import rank, world_size
from isograd.data.batches import PairBatch, PairTransform
from isograd.data.loader import Loader
from isograd.data.order import Order, share_of
from isograd.data.randomness import derive_key
from isograd.data.sources import PairSource
from isograd.tasks.contrastive.caching import CachingTower
from isograd.tasks.contrastive.scores import places_of_answers, retrieval_places
from isograd.tasks.interface import Preview

_ZERO_SHOT_TOPS = (1, 5)
_RECALL_TOPS = (1, 5, 10)
_PREVIEW_SAMPLES = 256


@dataclass(frozen=True)
class Evaluator:
    """All methods are collective, and give every rank the same result."""

    image_tower: CachingTower
    text_tower: CachingTower
    transform: PairTransform
    loader: Loader
    batch_size: int

    def scores(self, source: PairSource) -> dict[str, float]:
        samples = np.arange(len(source))
        images, texts = self._embed(source, samples)
        asked = share_of(samples, rank(), world_size()).tolist()
        image_keys, text_keys = (keys.tolist() for keys in gather(self._keys(source, asked)).T)
        places = {
            "image_to_text_recall": retrieval_places(images, image_keys, texts, text_keys, asked),
            "text_to_image_recall": retrieval_places(texts, text_keys, images, image_keys, asked),
        }
        scores: dict[str, float] = {}
        if source.class_prompts:
            labels = [[source.label(sample)] for sample in asked]
            place = gather(places_of_answers(images[asked], self._classes(source), labels))
            scores |= {f"zero_shot_top{top}": _share_within(place, top) for top in _ZERO_SHOT_TOPS}
        for name, own in places.items():
            place = gather(own)
            scores |= {f"{name}_at_{top}": _share_within(place, top) for top in _RECALL_TOPS}
        return scores | {"samples": len(place)}

    def preview(self, source: PairSource) -> Preview:
        samples = Order(len(source), min(len(source), _PREVIEW_SAMPLES), seed=0).samples(step=1)
        images, texts = self._embed(source, samples)
        captions = [source.caption(sample) for sample in samples.tolist()]
        best = [captions[row] for row in (images @ texts.T).argmax(dim=1).tolist()]
        pixels = self.transform.images(source, share_of(samples, rank(), world_size()), None)
        return Preview(gather(torch.from_numpy(pixels)), captions, best, images.cpu())

    def _embed(self, source: PairSource, samples: NDArray[np.int64]) -> tuple[Tensor, Tensor]:
        make = partial(_read_share, self.transform, source, samples, self.batch_size, rank(), world_size())
        images, texts = [], []
        for batch in self.loader.prefetch(make, range(0, len(samples), self.batch_size)):
            images.append(gather(self.image_tower.embed(batch.images)))
            texts.append(gather(self.text_tower.embed(batch.texts)))
        return torch.cat(images), torch.cat(texts)

    def _keys(self, source: PairSource, samples: list[int]) -> Tensor:
        """[samples, 2] identities of image and caption. Captions that the model cannot tell apart are one."""
        tokens = self.transform.captions.tokens([source.caption(n) for n in samples]) if samples else []
        keys = [(derive_key(source.image_name(n)), derive_key(*ids)) for n, ids in zip(samples, tokens, strict=True)]
        return torch.tensor(keys, dtype=torch.long).view(-1, 2)

    def _classes(self, source: PairSource) -> Tensor:
        """Each class's mean prompt embedding."""
        prompts = [prompt for of_class in source.class_prompts for prompt in of_class]
        embedded = []
        for start in range(0, len(prompts), self.batch_size):
            own = share_of(np.arange(start, min(start + self.batch_size, len(prompts))), rank(), world_size())
            rows = self.transform.captions([prompts[n] for n in own], own, merge_repeats=True)
            embedded.append(gather(self.text_tower.embed(rows)))
        by_class = torch.cat(embedded).split([len(of_class) for of_class in source.class_prompts])
        return normalize(torch.stack([embeddings.mean(dim=0) for embeddings in by_class]))


def score_names(source: PairSource) -> list[str]:
    zero_shot = [f"zero_shot_top{top}" for top in _ZERO_SHOT_TOPS if source.class_prompts]
    return zero_shot + [f"{way}_recall_at_{top}" for way in ("image_to_text", "text_to_image") for top in _RECALL_TOPS]


def _read_share(
    transform: PairTransform,
    source: PairSource,
    samples: NDArray[np.int64],
    batch_size: int,
    rank: int,
    world_size: int,
    start: int,
) -> PairBatch:
    return transform(source, share_of(samples[start : start + batch_size], rank, world_size), None)


def _share_within(places: Tensor, top: int) -> float:
    return int((places < top).sum()) / len(places)
