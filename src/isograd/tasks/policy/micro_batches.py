"""This rank's part of the rows of one pass, as the model's inputs and the labels of their trained tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from isograd.comm import copy_to_device, rank
from isograd.data.chat.batching import label_tensors, padded_length
from isograd.data.chat.encoding import UNKNOWN_STEP, Row
from isograd.losses.policy import Labels

Inputs = Callable[[Sequence[Row], int, slice], dict[str, Tensor]]
"""From rows, their padded length, and this rank's columns."""


@dataclass(frozen=True)
class MicroBatch:
    inputs: dict[str, Tensor]
    places: Tensor  # of the trained tokens' predictions, in the flattened batch
    targets: Tensor
    labels: Labels
    rows: Tensor  # of each trained token
    trained_in_row: Tensor  # on all ranks of `group`
    real: Tensor  # where there is a token of the global batch, and no padding
    group: ProcessGroup | None

    def sequence_mean(self, values: Tensor) -> Tensor:
        """Collective over `group`."""
        sums = values.new_zeros(len(self.trained_in_row), dtype=torch.float64).index_add_(0, self.rows, values.double())
        if self.group is not None:
            dist.all_reduce(sums, group=self.group)
        return (sums / self.trained_in_row).to(values.dtype)[self.rows]


def micro_batch(
    rows: Sequence[Row], inputs: Inputs, group: ProcessGroup | None, step: int, device: torch.device
) -> MicroBatch:
    ranks, place = (1, 0) if group is None else (group.size(), rank(group))
    length = padded_length(rows, ranks)
    columns = slice(place * length // ranks, (place + 1) * length // ranks)
    labels = {name: tensor[:, columns].flatten() for name, tensor in label_tensors(rows, length, shift=True).items()}
    places = labels["assistant_mask"].nonzero()[:, 0]
    of = {name: tensor[places] for name, tensor in labels.items()}
    ages = torch.where(of["create_step_mask"] == UNKNOWN_STEP, 0, step - of["create_step_mask"]).clamp(min=0).float()
    parts = (
        inputs(rows, length, columns),
        places,
        of["target_ids"],
        Labels(of["advantage_mask"], of["per_token_logprobs"], of["logprob_mask"], ages),
        places // (length // ranks),
        torch.tensor([row.trained for row in rows]),
        torch.arange(length)[columns] < torch.tensor([[len(row) if row.spans else 0] for row in rows]),
    )
    return MicroBatch(*copy_to_device(parts, device), group)
