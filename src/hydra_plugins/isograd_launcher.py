"""The Hydra launcher behind `-m`. Hydra takes launchers only from this namespace, and imports it for every app."""

from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig


class BatchLauncher(Launcher):
    """Composes every run of a batch first, and hands them all to the task function's `run_batch`."""

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        self._loader = hydra_context.config_loader
        self._run_batch = task_function.run_batch
        self._config = config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        composed = [self._loader.load_sweep_config(self._config, list(overrides)) for overrides in job_overrides]
        results = []
        for overrides, objective in zip(job_overrides, self._run_batch(composed, initial_job_idx), strict=True):
            results.append(JobReturn(overrides=overrides, status=JobStatus.COMPLETED))
            results[-1].return_value = objective
        return results
