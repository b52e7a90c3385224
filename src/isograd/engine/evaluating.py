"""Evaluate a model that a run has left."""

from pathlib import Path
from typing import cast

from isograd.config.schema import Config
from isograd.data.sharing import open_splits_on_node
from isograd.data.sources import RolloutSource
from isograd.engine.checkpoints.reading import open_saved_model
from isograd.engine.console import logging_to
from isograd.engine.metrics_file import metrics_line
from isograd.errors import ConfigError
from isograd.launch.process import Process
from isograd.tasks.contrastive.encoders import Encoders
from isograd.tasks.contrastive.evaluation import Evaluator, score_names
from isograd.tasks.policy.evaluation import Evaluator as PolicyEvaluator
from isograd.tasks.policy.runner import Runner
from isograd.tasks.policy.trial import try_out


def evaluate(folder: Path, step: str | None, config: Config, process: Process) -> None:
    """Print the scores as one line of JSON. Collective."""
    with logging_to(None, console=process.is_main):
        if not score_names(splits := open_splits_on_node(config.data), config):
            raise ConfigError("data.eval_path", "There is no evaluation data. Set data.eval_path.")
        saved = open_saved_model(folder, step, config)
        if config.data.kind == "chat":
            source = cast(RolloutSource, splits.eval)
            scores = PolicyEvaluator(try_out(Runner(config, process, saved)), source, config.train.batch_size).scores()
        else:
            scores = Evaluator(Encoders(config, process, splits.train, saved), splits, config).scores()
    if process.is_main:
        print(metrics_line({f"eval/{name}": score for name, score in scores.items()}), end="", flush=True)
