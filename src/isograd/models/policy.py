"""A language model as a module from tokens to the log-probabilities of some of them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from isograd.models.towers import blocks_of

TOKENS_PER_CHUNK = 256


class Policy(nn.Module):
    def __init__(self, model: Any, temperature: float) -> None:
        super().__init__()
        self.model = model
        # The vision tower is no block, as a rank with no image never enters it.
        self.blocks = list(blocks_of(model.get_decoder()))
        self._temperature = temperature
        text = model.config.get_text_config()
        self._scale = (getattr(text, "logit_scale", None) or 1.0) / (getattr(text, "logits_scaling", None) or 1.0)
        self._softcap = getattr(text, "final_logit_softcapping", None)

    def forward(
        self, inputs: Mapping[str, Tensor], places: Tensor, targets: Tensor, own_head: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The log-probability of each target, and the entropy, at `places` of the flattened batch.

        Logits exist for one chunk of those places at a time. With `own_head`, they are the model's own, and whole.
        """
        if own_head:
            return self._scored(self.model(**inputs, use_cache=False).logits.flatten(0, 1)[places], targets)
        states = self.model.base_model(**inputs, use_cache=False)[0].flatten(0, 1)[places]
        *earlier, last = zip(states.split(TOKENS_PER_CHUNK), targets.split(TOKENS_PER_CHUNK), strict=True)
        scores = [checkpoint(self._score, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in earlier]
        logprobs, entropies = zip(*scores, self._score(*last), strict=True)
        return torch.cat(logprobs), torch.cat(entropies)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Frozen parts stay as they were afterwards."""
        modes = {module: module.training for module in self.modules()}
        self.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode

    def _score(self, states: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model.get_output_embeddings()(states).float()
        if self._scale != 1:
            logits = logits * self._scale
        return self._scored((logits / self._softcap).tanh() * self._softcap if self._softcap else logits, targets)

    def _scored(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logprobs = (logits if self._temperature == 1 else logits / self._temperature).log_softmax(-1)
        del logits
        with torch.no_grad():
            entropies = -logprobs.exp().mul_(logprobs).nansum(-1)
        return -nn.functional.nll_loss(logprobs, targets, reduction="none"), entropies
