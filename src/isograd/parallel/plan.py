"""Apply the speed and memory techniques to a module, in the order in which they compose."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint

from isograd.comm.groups import world_size
from isograd.comm.nodes import ranks_by_node
from isograd.config.checks import shard_size
from isograd.config.schema import Config
from isograd.errors import ConfigError
from isograd.parallel.data_parallel import DataParallel, Replicated, Sharded, build_mesh
from isograd.parallel.storage import allocate

# All blocks share one budget of graphs, which tower, gradient mode, evaluation and one-row batches multiply.
_GRAPHS = 64


def choose_mesh(config: Config, device: torch.device) -> DeviceMesh | None:
    """Collective."""
    node_sizes = [len(ranks) for ranks in ranks_by_node()]
    if config.parallelism.strategy == "hsdp" and config.parallelism.shard_size is None and len(set(node_sizes)) > 1:
        raise ConfigError(
            "parallelism.shard_size",
            f"hsdp shards within a node, but the nodes hold {node_sizes} ranks. Set parallelism.shard_size.",
        )
    return build_mesh(device, shard_size(config, world_size(), node_sizes[0]), config.cluster.timeout_s)


def parallelize(
    module: nn.Module,
    blocks: Sequence[nn.Module],
    config: Config,
    mesh: DeviceMesh | None,
    device: torch.device,
    example: Mapping[str, Tensor] | None,
) -> DataParallel:
    """Spread `module`, which may have no weights yet, over the ranks, block by block. Collective.

    Methods are wrapped in place, so that parameter names stay those of the plain model. A pass on `example` shows which
    parameters get a gradient; without one, that may differ from pass to pass.
    """
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    replicates, has_unused = mesh is None and world_size() > 1 and bool(trained), example is None
    if mesh is None:
        allocate(module, device)
    if replicates and example is not None:
        # DDP waits for every gradient unless it is told to search. Which ones come does not depend on the values.
        has_unused = any(
            grad is None for grad in torch.autograd.grad(module(**example).sum(), trained, allow_unused=True)
        )
    for block in blocks:
        if config.train.compile:
            # Eager's generator gives a replay the first pass's dropout masks, though their graphs differ.
            block.forward = torch.compile(  # type: ignore[call-overload]  # its stubs lack recompile_limit
                block.forward, options={"fallback_random": True}, recompile_limit=_GRAPHS
            )
        if config.train.activation_checkpointing:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    if mesh is not None:
        return Sharded(module, blocks, mesh, config.parallelism.reshard_after_forward, has_unused)
    return Replicated(module, has_unused) if replicates else DataParallel(module)
