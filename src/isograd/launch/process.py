"""One rank's place in its job."""

import socket
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Process:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    master_addr: str = "127.0.0.1"
    master_port: int = 0
    node: int = 0
    host: str = field(default_factory=socket.gethostname)
    device: str = "cpu"  # chosen when the rank joins its job

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def as_environment(self) -> dict[str, str]:
        """The variables that torchrun would set."""
        values = {
            "RANK": self.rank,
            "WORLD_SIZE": self.world_size,
            "LOCAL_RANK": self.local_rank,
            "LOCAL_WORLD_SIZE": self.local_size,
            "GROUP_RANK": self.node,
            "MASTER_ADDR": self.master_addr,
            "MASTER_PORT": self.master_port,
        }
        return {name: str(value) for name, value in values.items()}
