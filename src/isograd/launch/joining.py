"""Choose this rank's device and threads, and join its job's process group."""

import dataclasses
import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from isograd.config.schema import ClusterConfig
from isograd.errors import ConfigError
from isograd.launch.process import Process


def join(process: Process, cluster: ClusterConfig, store_socket: socket.socket | None = None) -> Process:
    """Return `process` with its device. Collective. A single rank gets no process group.

    Rank 0 serves the rendezvous on `store_socket`, if its launcher has already bound one.
    """
    device = _choose_device(process, cluster.device)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, _usable_cpus() // process.local_size))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if process.world_size > 1:
        timeout = timedelta(seconds=cluster.timeout_s)
        store = None
        if store_socket is not None:
            store = dist.TCPStore(
                process.master_addr,
                process.master_port,
                process.world_size,
                is_master=process.is_main,
                timeout=timeout,
                master_listen_fd=store_socket.detach() if process.is_main else None,
            )
        dist.init_process_group(
            # Small CPU tensors travel by gloo on a GPU too, which spares a wait for the device.
            backend="cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
            store=store,
            rank=process.rank,
            world_size=process.world_size,
            timeout=timeout,
        )
    return dataclasses.replace(process, device=str(device))


def leave() -> None:
    """Wait until every rank is done, then close the process group. Collective."""
    if dist.is_initialized():
        dist.all_reduce(torch.zeros(1))
        dist.destroy_process_group()


def _choose_device(process: Process, wanted: str) -> torch.device:
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if (count := torch.cuda.device_count()) < process.local_size:
        raise ConfigError(
            "cluster.device",
            f"{process.local_size} rank(s) on {process.host} need a GPU each, but torch sees {count}. "
            "Start fewer ranks, or set cluster.device=cpu.",
        )
    return torch.device("cuda", process.local_rank)


def _usable_cpus() -> int:
    """torch's own count knows physical cores; the affinity mask knows what this process was given."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, torch.get_num_threads())
