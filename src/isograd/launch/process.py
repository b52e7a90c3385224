"""One rank's place in its job."""

import os
import socket
from dataclasses import dataclass, field

from isograd.errors import IsogradError


@dataclass(frozen=True)
class Process:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    master_addr: str = "127.0.0.1"
    master_port: int = 0
    host: str = field(default_factory=socket.gethostname)
    device: str = "cpu"  # chosen when the rank joins its job

    @property
    def is_main(self) -> bool:
        return self.rank == 0


def process_from_environment() -> Process | None:
    """This process as an outside launcher such as torchrun describes it, or None if there is none."""
    if "RANK" not in os.environ:
        if (tasks := _number("SLURM_STEP_NUM_TASKS", 1)) > 1:
            raise IsogradError(f"srun started {tasks} tasks, which would each train alone. Start torchrun inside srun.")
        return None
    rank, world_size = _number("RANK"), _number("WORLD_SIZE")
    if not 0 <= rank < world_size:
        raise IsogradError(f"The environment has RANK={rank}, which is outside WORLD_SIZE={world_size}.")
    return Process(
        rank=rank,
        world_size=world_size,
        local_rank=_number("LOCAL_RANK", rank),
        local_size=_number("LOCAL_WORLD_SIZE", world_size),
        master_addr=_variable("MASTER_ADDR"),
        master_port=_number("MASTER_PORT"),
    )


def _variable(name: str) -> str:
    if not os.environ.get(name):
        raise IsogradError(f"The environment has RANK but no {name}. Use torchrun, or unset RANK.")
    return os.environ[name]


def _number(name: str, default: int | None = None) -> int:
    if default is not None and name not in os.environ:
        return default
    if not (text := _variable(name)).isdecimal():
        raise IsogradError(f"The environment has {name}={text}, which must be a whole number.")
    return int(text)
