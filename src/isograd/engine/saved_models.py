"""Export or evaluate a model that a run has left."""

import dataclasses
from pathlib import Path
from typing import Any, cast

import torch

from isograd.config.building import from_stored
from isograd.config.checks import check_adapter_export
from isograd.config.schema import Config
from isograd.data.sharing import open_splits_on_node
from isograd.data.sources import RolloutSource
from isograd.engine.checkpoints.locating import locate_model
from isograd.engine.checkpoints.reading import Checkpoint, open_first_whole, open_saved_model
from isograd.engine.console import logging_to
from isograd.engine.metrics_file import metrics_line
from isograd.engine.run_folder import RunFolder
from isograd.errors import ConfigError, IsogradError
from isograd.launch.process import Process
from isograd.models.assembly import assemble, fill_weights
from isograd.models.choosing import choose_blueprint
from isograd.models.export import export_model
from isograd.tasks.contrastive.encoders import Encoders
from isograd.tasks.contrastive.evaluation import Evaluator, score_names
from isograd.tasks.policy.evaluation import Evaluator as PolicyEvaluator
from isograd.tasks.policy.runner import Runner
from isograd.tasks.policy.trial import try_out


def export(
    folder: Path, step: str | None, out: Path | None, dtype: str | None, lora: str | None, trusted: bool = False
) -> None:
    """In one process. A checkpoint's own settings do not decide whether code from it runs."""
    with logging_to(None, console=True):
        checkpoint = open_first_whole(locate_model(folder, step))
    config = from_stored(checkpoint.manifest.config)
    adapters = dataclasses.replace(config.model.lora, export=lora or config.model.lora.export)
    changes: dict[str, Any] = {"dtype": dtype or config.model.dtype, "trust_remote_code": trusted, "attention": None}
    model = dataclasses.replace(config.model, lora=adapters, **changes)
    config = dataclasses.replace(config, model=model, data=dataclasses.replace(config.data, chat_template=None))
    check_adapter_export(config)
    assembly = assemble(choose_blueprint(config, None, checkpoint.saved), config)
    fill_weights(assembly, config, checkpoint.saved, torch.device("cpu"))
    out = out or _default_folder(checkpoint)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise IsogradError(f"{out} exists already. Choose another folder with --out.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        export_model(assembly, config.model, out)
    except OSError as error:
        raise IsogradError(f"{out} cannot be written: {error.strerror}.") from error
    print(f"Step {checkpoint.manifest.progress.step} is exported to {out}")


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


def _default_folder(checkpoint: Checkpoint) -> Path:
    """`export` is for the newest checkpoint, and is never written over from here."""
    step = checkpoint.manifest.progress.step
    run = RunFolder(checkpoint.folder.parents[1])
    if checkpoint.folder.parent != run.checkpoints.root:
        return checkpoint.folder.with_name(f"export-{step}")
    newest = run.checkpoints.newest_first()[:1] == [checkpoint.folder]
    return run.export if newest and not run.export.exists() else run.root / f"export-{step}"
