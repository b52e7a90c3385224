"""Read a transformers model's config and tokenizer, and what follows from them."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

from isograd.errors import ConfigError, IsogradError, one_line
from isograd.models.overrides import overridden

_DROPOUT_KEY = re.compile(r"dropout|pdrop$|drop_path|drop_rate|^layerdrop$")
_UNLIMITED = 10**6  # a tokenizer with no limit of its own reports a huge one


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
