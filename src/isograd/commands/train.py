"""`isograd train OVERRIDES`."""

from isograd.commands.ranks import run_on_ranks
from isograd.config.schema import Config
from isograd.engine.run_folder import RunFolder, outcome_of
from isograd.launch.environment import process_from_environment


def train(config: Config) -> None:
    folder = RunFolder(config.run_dir)
    folder.require_unused()
    try:
        run_on_ranks("isograd.engine.training:train", config)
    except BaseException as error:
        if config.cluster.nproc > 1 and process_from_environment() is None:
            # A killed rank reports nothing, and its peers see only a closed connection.
            folder.finish(*outcome_of(error))
        raise
