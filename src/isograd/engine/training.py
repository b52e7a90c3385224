"""One rank's part of a training run, from an empty folder to the result."""

import dataclasses
import logging

from isograd.comm import barrier, gather_objects
from isograd.config.building import to_yaml
from isograd.config.schema import Config
from isograd.engine.console import logging_to
from isograd.engine.loop import run_steps
from isograd.engine.optimizer import optimizer_factory
from isograd.engine.provenance import describe_run
from isograd.engine.recorder import recording
from isograd.engine.run_folder import RunFolder, outcome_of
from isograd.launch.process import Process
from isograd.tasks.contrastive.task import ContrastiveTask

log = logging.getLogger(__name__)


def train(config: Config, process: Process) -> None:
    """Collective."""
    # Under torchrun each rank has composed its own config, and the default folder is named by the clock.
    ranks, run_dirs = zip(*gather_objects((process, config.run_dir)), strict=True)
    config = dataclasses.replace(config, run_dir=run_dirs[0])
    folder = RunFolder(config.run_dir)
    folder.create()
    if process.is_main:
        folder.start(to_yaml(config), describe_run(list(ranks)))
    barrier()  # from here on any rank can report a failure

    try:
        with logging_to(folder.logs / f"rank{process.rank}.log", console=process.is_main):
            _train(config, process, folder)
    except BaseException as error:
        folder.finish(*outcome_of(error), overwrite=False)  # the first rank to end knows why
        raise
    if process.is_main:
        folder.finish("finished")


def _train(config: Config, process: Process, folder: RunFolder) -> None:
    log.info("Run folder: %s", folder.root)
    build_optimizer = optimizer_factory(config.optim)
    task = ContrastiveTask(config, process)
    parameters = task.named_parameters()
    optimizer = build_optimizer(parameters)
    total_steps = config.train.steps or (config.train.epochs or 0) * task.steps_per_epoch
    log.info(
        "Training %s parameters for %d steps of %d samples, on %d rank(s) (%s, %s).",
        f"{sum(parameter.numel() for parameter in parameters.values()):,}",
        total_steps,
        config.train.batch_size,
        process.world_size,
        process.device,
        config.parallelism.strategy,
    )
    with recording(folder, config, total_steps, process.is_main) as recorder:
        run_steps(task, optimizer, recorder, config, total_steps, folder.export)
    log.info("Finished. The model is in %s", folder.export)
