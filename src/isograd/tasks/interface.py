"""All that the training loop knows of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from isograd.data.samples import Skipped
from isograd.models.assembly import Assembly
from isograd.parallel import clip_grad_norm_
from isograd.parallel.layout import Layout


@dataclass(frozen=True)
class StepReport:
    loss: Tensor  # of the global batch
    extras: Mapping[str, Tensor | float]
    tokens: float
    flops: float


@dataclass(frozen=True)
class Preview:
    """A few samples as the model sees them, on the CPU."""

    images: Tensor | None  # bytes, [n, 3, side, side]
    anchors: list[str] | None  # in place of images
    captions: list[str]
    best_captions: list[str]  # the model's choice among `captions`, for each image or anchor
    embeddings: Tensor  # of the images or anchors


class Task(ABC):
    """`accumulate_gradient`, `clip_gradient`, `evaluate` and `preview` are collective."""

    assembly: Assembly  # of this rank's stage
    layout: Layout
    data_fingerprint: str
    steps_per_epoch: int
    largest_micro_batch: int  # beyond which nothing is gained
    extra_names: Sequence[str]
    score_names: Sequence[str]

    @property
    def model(self) -> Any:
        """All that a checkpoint must hold of the task."""
        return self.assembly.model

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """Those that are trained, under the plain model's names."""
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    @abstractmethod
    def batches(self, steps: range) -> Iterator[Any]:
        """This rank's share of each of `steps`."""

    @abstractmethod
    def skipped_in(self, batch: Any) -> Sequence[Skipped]: ...

    @abstractmethod
    def accumulate_gradient(self, batch: Any, step: int) -> StepReport:
        """Leave the global batch's gradient on the parameters, which must have none yet."""

    @abstractmethod
    def evaluate(self, between_batches: Callable[[], None]) -> dict[str, float]:
        """`between_batches` is collective, and may raise to abandon the evaluation."""

    @abstractmethod
    def plain_gradient(self, model: nn.Module) -> tuple[float, dict[str, Tensor]]:
        """The first step's loss and gradient for `model`, which is whole, by none of this task's engine."""

    @abstractmethod
    def set_micro_batch(self, size: int) -> str:
        """Returns it in words."""

    @abstractmethod
    def run_dummy_micro_batch(self, size: int) -> None:
        """Forward and backward, holding as much as a step could at that size. Collective."""

    def clip_gradient(self, max_norm: float | None) -> Tensor:
        """Returns the norm before."""
        return clip_grad_norm_(self._trained, max_norm, pp_group=self.layout.stages, copies=self.copies())

    @cached_property
    def _trained(self) -> list[nn.Parameter]:
        return list(self.named_parameters().values())

    def copies(self) -> Sequence[Tensor]:
        """The parameters that an earlier stage holds too."""
        return ()

    def after_update(self) -> None:
        return None

    def close(self) -> None:
        """Local."""
        return

    def preview(self) -> Preview | None:
        return None
