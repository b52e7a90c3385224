"""From texts to token rows, with no more rows or padding than the model needs."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from isograd.data.rows import Rows

_MOST_KNOWN = 4096  # texts whose tokens are kept: a small set's, or the captions of classes
_AT_ONCE = 1024


@dataclass(frozen=True)
class TextSettings:
    """How a model wants its text."""

    max_length: int
    pad_to: int | None = None  # None: padding does not affect the model, and is trimmed
    masks: bool = True
    prompts: Mapping[str, str] = field(default_factory=dict)  # by role: anchor or positive
    pools_prompt: bool = True
    lower_case: bool = False


class CaptionTransform:
    def __init__(self, tokenizer: Any, settings: TextSettings) -> None:
        self._tokenizer = copy.deepcopy(tokenizer)  # calling it stores our settings, which must not be exported
        self._known: dict[str, list[int]] = {}
        self._settings = settings

    def __call__(
        self, texts: Sequence[str], keys: NDArray[np.int64], merge_repeats: bool, roles: Sequence[str] | None = None
    ) -> Rows:
        """Rows sorted by length. With `merge_repeats`, equal texts share one. `keys` seed their dropout."""
        settings = self._settings
        prompts = [settings.prompts.get(role, "") for role in roles or ["positive"] * len(texts)]
        prompted = list(zip(prompts, texts, strict=True))
        first_seen: dict[tuple[str, str], int] = {}
        firsts = [first_seen.setdefault(text, n) if merge_repeats else n for n, text in enumerate(prompted)]
        kept, kept_of_text = np.unique(np.array(firsts, np.int64), return_inverse=True)
        tokens = self.tokens([prompts[n] + texts[n] for n in kept] or [""])
        lengths = np.array([len(row) for row in tokens])
        by_length = np.argsort(lengths, kind="stable")
        lengths = lengths[by_length]

        width = settings.pad_to or lengths[-1]
        input_ids = np.full((len(tokens), width), self._tokenizer.pad_token_id, np.int64)
        is_token = np.arange(width) < lengths[:, None]
        input_ids[is_token] = [token for row in by_length for token in tokens[row]]
        inputs = {"input_ids": torch.from_numpy(input_ids)}
        if settings.masks:
            inputs["attention_mask"] = torch.from_numpy(is_token).long()
        if not settings.pools_prompt:
            skips = {prompt: self.prompt_length(prompt) for prompt in set(prompts)}
            skipped = np.array([skips[prompts[n]] for n in kept] or [0])[by_length]
            inputs["pooled"] = torch.from_numpy(is_token & (np.arange(width) >= skipped[:, None])).long()
        return Rows(
            inputs,
            samples=keys[kept[by_length[: len(kept)]]],
            lengths=None if settings.pad_to else lengths,
            row_of_sample=torch.from_numpy(np.argsort(by_length)[kept_of_text]),
        )

    def tokens(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, unpadded and never empty. One that spells a special token stays text."""
        if len(self._known) > _MOST_KNOWN:
            self._known = {}
        known = self._known if len(texts) <= _MOST_KNOWN else {}
        new = [text for text in dict.fromkeys(texts) if text not in known]
        for start in range(0, len(new), _AT_ONCE):  # the tokenizer holds far more than the ids
            known.update(zip(some := new[start : start + _AT_ONCE], self._encoded(some), strict=True))
        return [known[text] for text in texts]

    def _encoded(self, texts: Sequence[str]) -> list[list[int]]:
        rows = self._tokenizer(
            [text.lower() for text in texts] if self._settings.lower_case else list(texts),
            truncation=True,
            max_length=self._settings.max_length,
            padding=False,
            split_special_tokens=True,
            return_attention_mask=False,
        )["input_ids"]
        return [row or [self._tokenizer.pad_token_id] for row in rows]

    def prompt_length(self, prompt: str) -> int:
        """With the start token, but without the end token."""
        (row,) = self.tokens([prompt])
        return len(row) - (row[-1] in self._tokenizer.all_special_ids) if prompt else 0
