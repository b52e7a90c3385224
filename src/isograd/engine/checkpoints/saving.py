"""When a run is saved, what goes into its checkpoints, and which of them stay."""

import math
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from isograd.comm import is_main
from isograd.comm.agreeing import on_main
from isograd.config.changes import as_stored
from isograd.config.schema import Config
from isograd.engine.checkpoints.manifest import Manifest, Progress
from isograd.engine.checkpoints.state import OptimizerState, model_tensors
from isograd.engine.checkpoints.store import Score
from isograd.engine.checkpoints.writing import CheckpointWriter
from isograd.engine.recorder import Recorder
from isograd.engine.run_folder import RunFolder
from isograd.tasks.interface import Task


class Checkpoints:
    """Collective, but for `due` and `holds`."""

    def __init__(
        self,
        config: Config,
        task: Task,
        optimizer: OptimizerState,
        recorder: Recorder,
        total_steps: int,
        saved: int,
        micro_batch: int | None,
    ) -> None:
        """`saved` is the step that the run resumes from, or 0."""
        self._config = config
        self._task = task
        self._optimizer = optimizer
        self._recorder = recorder
        self._total_steps = total_steps
        self._saved_step = saved
        self._micro_batch = micro_batch
        self._folder = RunFolder(config.run_dir)
        self._metric, store = config.checkpoint.best, self._folder.checkpoints
        self._lowest = {"lowest": True, "highest": False}.get(config.checkpoint.best_is, "loss" in (self._metric or ""))
        best = on_main(partial(store.best, self._metric, self._lowest)) if self._metric else None
        self._best = best[1] if best else None
        self._prune = partial(store.prune, config.checkpoint.keep, self._metric, self._lowest)
        self.writer = CheckpointWriter(store, _description_of(task) if is_main() else {}, config.cluster.timeout_s)

    def due(self, step: int) -> bool:
        every = self._config.checkpoint.every
        return step == self._total_steps or bool(every and step % every == 0)

    def holds(self, step: int) -> bool:
        return step == self._saved_step

    def require_storable(self) -> None:
        """Call it after the first update, so that the run does not learn this at its end."""
        self._optimizer.split()

    def save(self, progress: Progress) -> None:
        tensors, plain = self._optimizer.split()
        events = self._recorder.event_sizes()
        manifest = Manifest(
            progress,
            self._total_steps,
            as_stored(self._config),
            self._task.data_fingerprint,
            plain,
            events,
            {},
            self._micro_batch,
        )
        records = [
            self._folder.metrics,
            self._folder.bad_samples,
            *(self._folder.tensorboard / name for name in events),
        ]
        self.writer.write(model_tensors(self._task.model) | tensors, manifest, flush_first=records)
        self.writer.then_on_main(self._prune)
        self._saved_step = progress.step
        if not self._config.checkpoint.background:
            self.writer.finish()

    def judge(self, progress: Progress, row: Mapping[str, float]) -> None:
        """Score the step's checkpoint. The best evaluation so far gets one, if it has none."""
        saved = progress.step == self._saved_step
        if self._metric is None or self._metric not in row or not (saved or self._metric.startswith("eval/")):
            return
        score = on_main(partial(Score, self._metric, self._lowest, row[self._metric]))
        if not math.isfinite(score.value):
            return
        if score.beats(self._best):
            self._best = score
            if not saved:
                self.save(progress)
        if progress.step == self._saved_step:
            self.writer.then_on_main(partial(self._folder.checkpoints.score_newest, score))
            self.writer.then_on_main(self._prune)


def _description_of(task: Task) -> dict[str, bytes]:
    """Made once, since a large tokenizer is slow to write."""
    with tempfile.TemporaryDirectory() as name:
        task.assembly.blueprint.describe(folder := Path(name))
        return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
