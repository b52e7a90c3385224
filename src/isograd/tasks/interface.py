"""All that the training loop knows of a task."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn

from isograd.data.samples import Skipped


@dataclass(frozen=True)
class StepReport:
    loss: Tensor  # of the global batch
    extras: dict[str, Tensor]


@dataclass(frozen=True)
class Preview:
    """A few samples as the model sees them, on the CPU."""

    images: Tensor | None  # bytes, [n, 3, side, side]
    anchors: list[str] | None  # in place of images
    captions: list[str]
    best_captions: list[str]  # the model's choice among `captions`, for each image or anchor
    embeddings: Tensor  # of the images or anchors


class Task(Protocol):
    """Every method but `named_parameters`, `batches`, `skipped_in` and `describe_model` is collective."""

    model: nn.Module  # all that a checkpoint must hold of the task
    data_fingerprint: str

    @property
    def extra_names(self) -> Sequence[str]: ...

    @property
    def score_names(self) -> Sequence[str]: ...

    @property
    def steps_per_epoch(self) -> int: ...

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """Those that are trained, under the plain model's names."""

    def batches(self, steps: range) -> Iterator[Any]:
        """This rank's share of each of `steps`."""

    def skipped_in(self, batch: Any) -> Sequence[Skipped]: ...

    def accumulate_gradient(self, batch: Any, step: int) -> StepReport:
        """Leave the global batch's gradient on the parameters, which must have none yet."""

    def after_update(self) -> None: ...

    def evaluate(self, between_batches: Callable[[], None]) -> dict[str, float]:
        """`between_batches` is collective, and may raise to abandon the evaluation."""

    def preview(self) -> Preview | None: ...

    def describe_model(self, folder: Path) -> None:
        """Write what `model.path` needs to build this model again, but for its weights."""

    def export(self, folder: Path) -> None: ...
