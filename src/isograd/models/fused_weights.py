"""Files keep a mixture's experts one by one, and the model stacks them. This shows the files as the model has them."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from isograd.errors import IsogradError
from isograd.models.weight_files import Stored, Weights
from isograd.parallel.storage import Box


@dataclass(frozen=True)
class Fusion:
    """Stack each list of `sources`, and join the stacks along dimension 1. Or swap the last two of a single tensor."""

    sources: list[list[str]]
    transposes: bool = False


class FusedWeights:
    def __init__(self, weights: Weights, fusions: Mapping[str, Fusion]) -> None:
        self._weights = weights
        self._fusions = fusions
        used = {name for fusion in fusions.values() for names in fusion.sources for name in names}
        self.contents = {name: stored for name, stored in weights.contents.items() if name not in used}
        for name, fusion in fusions.items():
            first, *_ = parts = [weights.contents[source] for names in fusion.sources for source in names]
            if len(set(parts)) > 1 or len(set(map(len, fusion.sources))) > 1:
                raise IsogradError(f"The stored experts of {name} are incomplete, or differ in shape.")
            stacked = (len(fusion.sources[0]), first.shape[0] * len(fusion.sources), *first.shape[1:])
            self.contents[name] = Stored(_swapped(first.shape) if fusion.transposes else stacked, first.dtype)

    def read(self, name: str, box: Box) -> Tensor:
        """Of the experts, only those in `box`."""
        if (fusion := self._fusions.get(name)) is None:
            return self._weights.read(name, box)
        if fusion.transposes:
            return self._weights.read(fusion.sources[0][0], box and _swapped(box)).transpose(1, 2)
        experts = list(zip(*fusion.sources, strict=True))[box[0] if box else slice(None)]
        return torch.stack([torch.cat([self._weights.read(part, ()) for part in parts])[box[1:]] for parts in experts])


def _swapped(triple: tuple) -> tuple:
    return triple[0], triple[2], triple[1]
