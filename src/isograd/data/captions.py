"""From captions to token rows, with no more rows or padding than the model needs."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from isograd.data.rows import Rows


class CaptionTransform:
    def __init__(self, tokenizer: Any, max_length: int, ignores_padding: bool) -> None:
        self._tokenizer = copy.deepcopy(tokenizer)  # calling it stores our settings, which must not be exported
        self._max_length = max_length
        self._ignores_padding = ignores_padding

    def __call__(self, captions: Sequence[str], samples: NDArray[np.int64], merge_repeats: bool) -> Rows:
        """Rows sorted by length. With `merge_repeats`, equal captions share one."""
        first_seen: dict[str, int] = {}
        firsts = [first_seen.setdefault(text, n) if merge_repeats else n for n, text in enumerate(captions)]
        kept, kept_of_sample = np.unique(np.array(firsts, np.int64), return_inverse=True)
        tokens = self.tokens([captions[n] for n in kept] or [""])
        lengths = np.array([len(row) for row in tokens])
        by_length = np.argsort(lengths, kind="stable")
        lengths = lengths[by_length]

        width = lengths[-1] if self._ignores_padding else self._max_length
        input_ids = np.full((len(tokens), width), self._tokenizer.pad_token_id, np.int64)
        is_token = np.arange(width) < lengths[:, None]
        input_ids[is_token] = [token for row in by_length for token in tokens[row]]
        inputs = {"input_ids": torch.from_numpy(input_ids)}
        if not self._ignores_padding:
            inputs["attention_mask"] = torch.from_numpy(is_token).long()
        return Rows(
            inputs,
            samples=samples[kept[by_length[: len(kept)]]],
            lengths=lengths if self._ignores_padding else None,
            row_of_sample=torch.from_numpy(np.argsort(by_length)[kept_of_sample]),
        )

    def tokens(self, captions: Sequence[str]) -> list[list[int]]:
        """Each caption's ids, unpadded. One that spells a special token stays text."""
        return self._tokenizer(
            list(captions),
            truncation=True,
            max_length=self._max_length,
            padding=False,
            split_special_tokens=True,
            return_attention_mask=False,
        )["input_ids"]
