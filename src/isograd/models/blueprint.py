"""All of a model but its weights. Each kind of model is one subclass."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

from isograd.config.schema import Config
from isograd.errors import ConfigError, IsogradError, one_line
from isograd.models.overrides import overridden

_DROPOUT_KEY = re.compile(r"dropout|pdrop$|drop_path|drop_rate|^layerdrop$")
_UNLIMITED = 10**6  # a tokenizer with no limit of its own reports a huge one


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


@contextmanager
def loading(key: str, path: str) -> Iterator[None]:
    """Word whatever goes wrong as a fault of the setting."""
    try:
        yield
    except ConfigError:
        raise
    except IsogradError as error:
        raise ConfigError(key, f"{key}={path}: {error}") from error
    except Exception as error:  # the Hub, JSON, safetensors and tokenizers each raise their own kinds
        raise ConfigError(key, f"{key}={path} cannot be loaded: {one_line(error)}") from error


def read_config(
    path: str,
    dropout: float | None,
    subfolder: str = "",
    trusted: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> Any:
    if Path(path, "adapter_config.json").is_file():
        raise IsogradError("This is a LoRA adapter. Give a folder into which it has been merged.")
    try:
        config = AutoConfig.from_pretrained(path, subfolder=subfolder, trust_remote_code=trusted)
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise IsogradError(
            "It brings its own code. For a chat model whose code you trust, set model.trust_remote_code=true."
        ) from error
    return with_dropout(overridden(config, overrides or {}), dropout)


def with_dropout(config: Any, dropout: float | None) -> Any:
    for holder, name in _dropout_rates(config) if dropout is not None else ():
        setattr(holder, name, dropout)
    return config


def require_fitting(tokenizer: Any, text_config: Any) -> None:
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise IsogradError("It has no tokenizer files. Save the model's tokenizer or processor into it.")
    if len(tokenizer) > (rows := text_config.vocab_size):
        raise IsogradError(f"It has a tokenizer of {len(tokenizer)} tokens, but the model embeds only {rows}.")


def read_tokenizer(path: str, text_config: Any, subfolder: str = "") -> Any:
    tokenizer = AutoTokenizer.from_pretrained(path, subfolder=subfolder, trust_remote_code=False)
    require_fitting(tokenizer, text_config)
    if tokenizer.pad_token_id is None:
        if (stand_in := tokenizer.eos_token or tokenizer.unk_token) is None:
            raise IsogradError("Its tokenizer has no pad token. Set one and save it again.")
        tokenizer.pad_token = stand_in
    return tokenizer


def position_limit(text_config: Any) -> int:
    if (positions := getattr(text_config, "max_position_embeddings", 0)) <= 0:
        return _UNLIMITED
    # RoBERTa and its kin count positions from after their padding index.
    return positions - 2 if positions % 8 == 2 and getattr(text_config, "pad_token_id", None) == 1 else positions


def usual_length(text_config: Any, tokenizer: Any) -> int:
    limit = min(position_limit(text_config), tokenizer.model_max_length)
    return limit if limit < _UNLIMITED else 512


def has_dropout(config: Any) -> bool:
    return any(getattr(holder, name) > 0 for holder, name in _dropout_rates(config))


def _dropout_rates(config: Any) -> list[tuple[Any, str]]:
    rates = []
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            rates += _dropout_rates(value)
        elif _DROPOUT_KEY.search(name) and type(value) in (int, float):
            rates.append((config, name))
    return rates
