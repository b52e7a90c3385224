"""A language model as a module from tokens to the log-probabilities of some of them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.utils.checkpoint import checkpoint

from isograd.models.experts import router_loss
from isograd.models.stages import Stage

TOKENS_PER_CHUNK = 256


class Scores(NamedTuple):
    """The last stage has the first two, and every other one what it sends on."""

    logprobs: Tensor | None
    entropies: Tensor | None
    sent: Tensor | None
    usage: Tensor | None  # of this stage's routers


class Policy(nn.Module):
    def __init__(self, model: Any, stage: Stage | None, temperature: float) -> None:
        super().__init__()
        self.model = model
        self.router_loss = router_loss(model)
        self._stage = stage
        self._temperature = temperature
        text = model.config.get_text_config()
        self._scale = (getattr(text, "logit_scale", None) or 1.0) / (getattr(text, "logits_scaling", None) or 1.0)
        self._softcap = getattr(text, "final_logit_softcapping", None)

    def forward(
        self,
        inputs: Mapping[str, Tensor],
        places: Tensor,
        targets: Tensor,
        real: Tensor,
        received: Tensor | None = None,
        group: ProcessGroup | None = None,
        own_head: bool = False,
        scored: bool = True,
    ) -> Scores:
        """The log-probability of each target, and the entropy, at `places` of the flattened batch.

        Logits exist for one chunk of those places at a time. With `own_head`, they are the model's own, and whole.
        """
        options = {"use_cache": False} | ({"output_router_logits": not own_head} if self.router_loss else {})
        if self._stage is None:
            output, sent = (self.model if own_head else self.model.base_model)(**inputs, **options), None
        else:
            output, sent = self._stage.run(inputs, received, group, own_head, options)
        usage = self.router_loss.usage(getattr(output, "router_logits", None) or (), real) if self.router_loss else None
        if sent is not None or not scored:
            return Scores(None, None, sent, usage)
        states = output[0].flatten(0, 1)[places]
        if own_head:
            return Scores(*self._scored(states, targets), None, usage)
        *earlier, last = zip(states.split(TOKENS_PER_CHUNK), targets.split(TOKENS_PER_CHUNK), strict=True)
        scores = [checkpoint(self._score, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in earlier]
        logprobs, entropies = zip(*scores, self._score(*last), strict=True)
        return Scores(torch.cat(logprobs), torch.cat(entropies), None, usage)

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


def always_backpropagate_through(block: nn.Module) -> None:
    """Under adapters, only a rank with an image would, and the ranks' collectives would come in different orders."""

    def require_gradient(module: nn.Module, args: tuple[Any, ...]) -> None:
        if args and torch.is_grad_enabled():
            args[0].requires_grad_()

    block.register_forward_pre_hook(require_gradient, prepend=True)
