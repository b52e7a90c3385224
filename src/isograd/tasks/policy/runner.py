"""The model as the policy task uses it: built without weights, spread over the ranks, filled, and run pass by pass."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from isograd.comm import rank, world_size
from isograd.comm.agreeing import on_all_ranks
from isograd.config.schema import Config
from isograd.data.chat.encoding import ChatEncoder, Row, Span
from isograd.data.chat.shares import RolloutReader, Share
from isograd.data.randomness import derive_key
from isograd.errors import IsogradError
from isograd.launch.process import Process
from isograd.launch.watchdog import note_progress
from isograd.models.assembly import assemble, fill_weights
from isograd.models.blueprint import Saved
from isograd.models.choosing import agree_on_blueprint
from isograd.models.language_model import LanguageBlueprint
from isograd.models.policy import Policy
from isograd.parallel.plan import choose_mesh, parallelize
from isograd.parallel.planner import Planner
from isograd.tasks.inputs import build_loader
from isograd.tasks.policy.dealing import Dealt, deal
from isograd.tasks.policy.micro_batches import MicroBatch, micro_batch
from isograd.tasks.precision import choose_autocast, seed_dropout

Judge = Callable[[MicroBatch, Tensor, Tensor], Tensor]
"""From a pass's log-probabilities and entropies to its share of the loss."""

_TOKENS_PER_PASS = {"cpu": 512, "cuda": 8192}
_TOLERANCE = 1e-3


class Runner:
    """Building it, and all its methods, are collective."""

    def __init__(self, config: Config, process: Process, saved: Saved | None) -> None:
        self._seed = config.seed
        self.device = device = torch.device(process.device)
        self._autocast = choose_autocast(config.train.precision, device)
        blueprint = agree_on_blueprint(config, None, saved)
        assert isinstance(blueprint, LanguageBlueprint)
        self.blueprint = blueprint
        self.reader = build_reader(blueprint, config)
        self.loader = build_loader(config, device)
        self.planner = _planner(blueprint, config, device)
        self.assembly = assemble(blueprint, config)
        self._policy = policy = Policy(self.assembly.model, config.loss.temperature)
        self._parallel = parallelize(policy, policy.blocks, config, choose_mesh(config, device), device, example=None)
        fill_weights(self.assembly, config, saved, device)
        self._try_out()

    def deal(self, share: Share) -> Dealt:
        return deal(share, self.planner)

    def backpropagate(self, dealt: Dealt, step: int, judge: Judge) -> None:
        """Leave the sum over all ranks and passes on the parameters."""
        passes = self._passes(dealt)
        for number, rows in enumerate(passes, 1):
            with self._parallel.accumulating(last=number == len(passes)):
                self._forward(dealt, rows, step, judge).backward()
        for parameter in self._policy.parameters():
            if parameter.requires_grad and parameter.grad is None:  # an optimiser would skip it, in some layouts
                parameter.grad = torch.zeros_like(parameter)

    def score(self, dealt: Dealt, judge: Judge) -> None:
        with self._policy.evaluating():
            for rows in self._passes(dealt):
                self._forward(dealt, rows, 0, judge)
        self._parallel.release()

    def _passes(self, dealt: Dealt) -> list[tuple[int, ...]]:
        own = [one.rows for one in dealt.plan.passes[rank()]] or [()]  # an empty share still joins the reduction
        return own + [()] * (self._parallel.passes_needed(len(own)) - len(own))

    def _forward(self, dealt: Dealt, rows: tuple[int, ...], step: int, judge: Judge) -> Tensor:
        note_progress()
        seed_dropout(derive_key(self._seed, "policy", step, *rows[:1]), self.device)
        batch = micro_batch([dealt.rows[row] for row in rows], self.reader.encoder.pad_id, step, self.device)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._autocast):
            logprobs, entropies = self._parallel.module(batch.inputs, batch.places, batch.targets)
        return judge(batch, logprobs, entropies)

    def _try_out(self) -> None:
        """Any model may be named, so see that this one can keep the promise."""
        ids = np.array(self.reader.encoder.vocabulary.encode("One, two, three, four, five.", {}))[:8]
        spans = [Span(0, 1, np.zeros(len(ids) // 2), None, None, 0)]

        def logprobs(ids: np.ndarray, own_head: bool) -> Tensor:
            batch = micro_batch([Row(ids, spans)], 0, 0, self.device)
            return self._parallel.module(batch.inputs, batch.places, batch.targets, own_head)[0]

        with self._policy.evaluating():
            ours, own, shorter = logprobs(ids, False), logprobs(ids, True), logprobs(ids[: spans[0].stop], False)
        self._parallel.release()
        on_all_ranks(
            partial(_require_close, ours, own, "This model changes its logits in a way that is not known here")
        )
        on_all_ranks(partial(_require_close, ours, shorter, "In this model, a token depends on the tokens after it"))


def build_reader(blueprint: LanguageBlueprint, config: Config) -> RolloutReader:
    encoder = ChatEncoder(blueprint.processor, config.data.template_args)
    return RolloutReader(encoder, blueprint.max_length, config.data.media)


def _planner(blueprint: LanguageBlueprint, config: Config, device: torch.device) -> Planner:
    text = blueprint.config.get_text_config()
    # LongRoPE chooses its frequencies by the longest row in the batch.
    alone = "longrope" in str(getattr(text, "rope_parameters", None))
    return Planner(
        world_size(),
        config.train.micro_batch_tokens or _TOKENS_PER_PASS[device.type],
        1 if alone else config.train.micro_batch_size,
        attention_length=12 * text.hidden_size,
    )


def _require_close(first: Tensor, second: Tensor, reason: str) -> None:
    if (difference := (first - second).abs().max().item()) > _TOLERANCE:
        raise IsogradError(f"{reason}: log-probabilities differ by {difference:.1e}. It cannot be trained exactly.")
