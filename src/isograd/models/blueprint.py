"""All of a model but its weights. Each kind of model is one subclass."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from isograd.config.schema import Config


class Saved(NamedTuple):
    """A model that takes the place of `model.path`."""

    path: str
    fill: Callable[[Any, frozenset[str]], None] | None
    """Gives this rank's part its weights, of which the named may be absent. Local. None: they are in `path`."""


class Pretrained(NamedTuple):
    """Where the weights of one submodule are."""

    module: str
    key: str  # the setting that named it
    path: str
    subfolder: str = ""
    may_have_heads: bool = False


@dataclass(kw_only=True)
class Blueprint(ABC):
    config: Any
    pretrained: list[Pretrained]  # none: the weights are drawn from the seed

    @abstractmethod
    def build(self) -> Any: ...

    @abstractmethod
    def describe(self, folder: Path) -> None:
        """Write all of an export but its weights."""

    @abstractmethod
    def trained_blocks(self, model: Any, frozen: tuple[str, ...]) -> list[nn.Module]:
        """The layers that get adapters."""

    @abstractmethod
    def freeze(self, model: Any, config: Config) -> None:
        """Mark what is not trained, and take it out of training mode."""

    def complete(self, model: Any, config: Config) -> dict[str, Tensor]:
        """Add what the loss needs, and give values for all parameters that the pretrained files need not have."""
        return {}

    def transformer(self, model: Any) -> Any:
        """The part that transformers loads, and that an adapter belongs to."""
        return model

    def save_weights(self, model: Any, folder: Path, transformer: Any) -> None:
        """`transformer` may be peft's wrapper around that part."""
        transformer.save_pretrained(folder)
        self.describe(folder)

    def _write_config(self, folder: Path) -> None:
        """Unless saving the weights has written one. An adapter's is its base model's."""
        if not any((folder / name).exists() for name in ("config.json", "adapter_config.json")):
            self.config.save_pretrained(folder)
