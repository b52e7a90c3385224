"""Apply the speed and memory techniques to a module, in the order in which they compose."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint

from isograd.comm.groups import world_size
from isograd.config.schema import Config
from isograd.parallel.data_parallel import DataParallel, Replicated, Sharded

# All blocks share one budget of graphs, which tower, gradient mode, evaluation and one-row batches multiply.
_GRAPHS = 64


def parallelize(
    module: nn.Module,
    blocks: Sequence[nn.Module],
    config: Config,
    mesh: DeviceMesh | None,
    device: torch.device,
) -> DataParallel:
    """Place `module` on `device` and spread it over the ranks, block by block. Collective.

    Methods are wrapped in place, so that parameter names stay those of the plain model.
    """
    for block in blocks:
        if config.train.compile:
            # Eager's generator gives a replay the first pass's dropout masks, though their graphs differ.
            block.forward = torch.compile(  # type: ignore[call-overload]  # its stubs lack recompile_limit
                block.forward, options={"fallback_random": True}, recompile_limit=_GRAPHS
            )
        if config.train.activation_checkpointing:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    if mesh is not None:
        return Sharded(module, blocks, mesh, config.parallelism.reshard_after_forward)
    module.to(device)
    return Replicated(module) if world_size() > 1 else DataParallel(module)
