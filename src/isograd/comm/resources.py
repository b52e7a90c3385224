"""This process's own ports and cached memory. Nothing here is collective."""

import gc
import os
import socket

import torch


def free_port(master_addr: str | None = None) -> tuple[str, int]:
    """This machine's address on the route to the master, and a port that is free on it now.

    The master defaults to `MASTER_ADDR`, and else to this machine.
    """
    master = master_addr or os.environ.get("MASTER_ADDR") or "127.0.0.1"
    family, _, _, _, target = min(socket.getaddrinfo(master, 9, type=socket.SOCK_DGRAM))  # IPv4 first
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # picks a route, and sends nothing
        address = probe.getsockname()[0]
    with socket.create_server((address, 0), family=family) as server:
        return address, server.getsockname()[1]


def free_cached_memory() -> None:
    """Collect unreachable tensors, and return the accelerator's cached blocks to its driver."""
    gc.collect()
    if torch.accelerator.is_available():
        torch.accelerator.empty_cache()
