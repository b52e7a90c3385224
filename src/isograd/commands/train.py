"""`isograd train OVERRIDES`."""

import os

from isograd.commands.ranks import run_on_ranks
from isograd.config.schema import Config
from isograd.engine.run_folder import RunFolder, outcome_of


def train(config: Config) -> None:
    folder = RunFolder(config.run_dir)
    folder.require_unused()
    try:
        run_on_ranks("isograd.engine.training:train", config)
    except BaseException as error:
        if config.cluster.nproc > 1 and "RANK" not in os.environ:
            # A killed rank reports nothing, and its peers see only a closed connection.
            folder.finish(*outcome_of(error))
        raise
