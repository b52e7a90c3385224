"""Choose this rank's device and threads, and join its job's process group."""

import dataclasses
import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from isograd.comm import barrier, node_group, object_group, share_authkey
from isograd.config.schema import ClusterConfig
from isograd.errors import ConfigError, IsogradError
from isograd.launch.environment import has_own_gpus
from isograd.launch.process import Process
from isograd.launch.rendezvous import meet
from isograd.launch.threads import set_threads


def join(process: Process, cluster: ClusterConfig, store_socket: socket.socket | None = None) -> Process:
    """Return `process` with its device. Collective. A single rank gets no process group."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    device = choose_device(process, cluster.device, gpus)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if process.world_size > 1:
        os.environ.update(process.as_environment())
        if not dist.is_initialized():
            _init_groups(process, cluster, device, meet(process, cluster.rendezvous_timeout_s, store_socket))
        share_authkey()
    set_threads()
    return dataclasses.replace(process, device=str(device))


def leave() -> None:
    """Wait until every rank is done, then close the process group. Collective."""
    if dist.is_initialized():
        barrier()
        dist.destroy_process_group()


def choose_device(process: Process, wanted: str, gpus: int) -> torch.device:
    if wanted == "cpu" or (wanted == "auto" and gpus == 0):
        return torch.device("cpu")
    if 0 < gpus < process.local_size and has_own_gpus():
        return torch.device("cuda", 0)
    if gpus < process.local_size:
        raise ConfigError(
            "cluster.device",
            f"{process.local_size} rank(s) on {process.host} need a GPU each, but torch sees {gpus}. "
            "Start fewer ranks, or set cluster.device=cpu.",
        )
    return torch.device("cuda", process.local_rank)


def _init_groups(process: Process, cluster: ClusterConfig, device: torch.device, store: dist.Store) -> None:
    timeout = timedelta(seconds=cluster.timeout_s)
    store.set_timeout(timeout)
    # Small CPU tensors travel by gloo on a GPU too, which spares a wait for the device.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    try:
        dist.init_process_group(backend, store=store, rank=process.rank, world_size=process.world_size, timeout=timeout)
        for group in (object_group(), node_group()):
            dist.distributed_c10d.set_timeout(timeout, group)  # a new group inherits none
    except RuntimeError as error:
        raise IsogradError(
            f"The ranks met, but cannot connect to each other: {str(error).splitlines()[0]} If {process.host} "
            "resolves to a loopback address, set GLOO_SOCKET_IFNAME to the interface that reaches the other nodes."
        ) from error
