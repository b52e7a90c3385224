"""Which task a config means."""

from isograd.config.schema import Config
from isograd.launch.process import Process
from isograd.models.blueprint import Saved
from isograd.tasks.contrastive.task import ContrastiveTask
from isograd.tasks.interface import Task
from isograd.tasks.policy.live import LiveTask
from isograd.tasks.policy.task import PolicyTask


def build_task(config: Config, process: Process, saved: Saved | None) -> Task:
    """Collective."""
    if config.rollouts.is_live:
        return LiveTask(config, process, saved)
    return (PolicyTask if config.data.kind == "chat" else ContrastiveTask)(config, process, saved)
