"""Who and where this process is; starting ranks, and ending them."""

from isograd.launch.process import Process
from isograd.launch.setup import setup_slurm

__all__ = ["Process", "setup_slurm"]
