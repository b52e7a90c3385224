"""The rows of one pass, as the model's inputs and the labels of their trained tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from isograd.comm import copy_to_device
from isograd.data.chat.batching import label_tensors, model_inputs, padded_length
from isograd.data.chat.encoding import UNKNOWN_STEP, Row
from isograd.losses.policy import Labels


@dataclass(frozen=True)
class MicroBatch:
    inputs: dict[str, Tensor]
    places: Tensor  # of the trained tokens' predictions, in the flattened batch
    targets: Tensor
    labels: Labels
    rows: Tensor  # of each trained token
    trained_in_row: Tensor

    def sequence_mean(self, values: Tensor) -> Tensor:
        sums = values.new_zeros(len(self.trained_in_row), dtype=torch.float64).index_add_(0, self.rows, values.double())
        return (sums / self.trained_in_row).to(values.dtype)[self.rows]


def micro_batch(rows: Sequence[Row], pad_id: int, step: int, device: torch.device) -> MicroBatch:
    """With no rows, one that has nothing to train, and so a gradient of zero."""
    rows = rows or [Row(np.full(2, pad_id))]
    length = padded_length(rows, 1)
    labels = label_tensors(rows, length, shift=True)
    places = labels["assistant_mask"].flatten().nonzero()[:, 0]
    of = {name: tensor.flatten()[places] for name, tensor in labels.items()}
    ages = torch.where(of["create_step_mask"] == UNKNOWN_STEP, 0, step - of["create_step_mask"]).clamp(min=0).float()
    parts = (
        model_inputs(rows, length, pad_id),
        places,
        of["target_ids"],
        Labels(of["advantage_mask"], of["per_token_logprobs"], of["logprob_mask"], ages),
        places // length,
        torch.tensor([row.trained for row in rows]),
    )
    return MicroBatch(*copy_to_device(parts, device))
