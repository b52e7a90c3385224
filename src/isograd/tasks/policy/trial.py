"""Any model may be named, so see at the start that this one can keep the promise."""

import numpy as np
import torch
from torch import Tensor

from isograd.comm import gather_objects
from isograd.data.chat.encoding import Row, Span
from isograd.errors import IsogradError
from isograd.parallel.planner import Pass, Plan
from isograd.tasks.policy.dealing import Dealt
from isograd.tasks.policy.micro_batches import MicroBatch
from isograd.tasks.policy.runner import Runner

_TOLERANCE = 1e-3
_LENGTH, _TRAINED = 9, 6


def try_out(runner: Runner) -> Runner:
    """Collective."""
    ids = np.resize(runner.reader.encoder.vocabulary.encode("One, two, three, four, five.", {}), _LENGTH)
    ours = _logprobs(runner, ids)
    others = {
        "This model changes its logits in a way that is not known here": _logprobs(runner, ids, own_head=True),
        "In this model, a token depends on the tokens after it": _logprobs(runner, ids[: _TRAINED + 1]),
    }
    if contexts := runner.layout.contexts:
        others["This model's rows cannot be split over ranks"] = _logprobs(runner, ids, min(contexts))
    for reason, other in others.items():
        if (difference := (ours - other).abs().max().item()) > _TOLERANCE:
            raise IsogradError(f"{reason}: log-probabilities differ by {difference:.1e}. It cannot be trained exactly.")
    return runner


def _logprobs(runner: Runner, ids: np.ndarray, ranks: int = 1, own_head: bool = False) -> Tensor:
    row, found = Row(ids, [Span(0, 1, np.zeros(_TRAINED), None, None, 0)]), list[float]()

    def judge(batch: MicroBatch, logprobs: Tensor, entropies: Tensor) -> Tensor:
        found.extend(logprobs.tolist() if runner.layout.tensor_rank == 0 else ())
        return logprobs.sum()

    passes = [[Pass((0,), 0, ranks)] * (place < ranks) for place in range(runner.layout.data_size)]
    runner.score(Dealt({0: row}, Plan(passes, []), [len(row)]), judge, own_head, exact=True)
    return torch.tensor([value for own in gather_objects(found) for value in own])
