"""Send each step's metrics to metrics.jsonl, TensorBoard and the console."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TextIO

from isograd.config.schema import Config
from isograd.engine.board import Board
from isograd.engine.console import ProgressDisplay
from isograd.engine.run_folder import RunFolder, metrics_line
from isograd.tasks.interface import Preview


class Recorder:
    """Records nothing. That is the job of every rank but the main one."""

    def record(self, row: Mapping[str, float]) -> None:
        pass

    def show(self, preview: Preview, step: int, last: bool) -> None:
        pass


@dataclass
class _MainRecorder(Recorder):
    metrics: TextIO
    board: Board
    display: ProgressDisplay

    def record(self, row: Mapping[str, float]) -> None:
        self.metrics.write(metrics_line(row))
        self.metrics.flush()
        self.board.record(row)
        self.display.update(row)

    def show(self, preview: Preview, step: int, last: bool) -> None:
        self.board.show(preview, step, project=last)


@contextmanager
def recording(folder: RunFolder, config: Config, total_steps: int, is_main: bool) -> Iterator[Recorder]:
    if not is_main:
        yield Recorder()
        return
    with (
        folder.metrics.open("w", encoding="utf-8") as metrics,
        closing(Board(folder.tensorboard, config)) as board,
        closing(ProgressDisplay(total_steps)) as display,
    ):
        yield _MainRecorder(metrics, board, display)
