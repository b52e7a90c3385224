"""`isograd train OVERRIDES`."""

import contextlib

from isograd.commands.ranks import run_on_ranks
from isograd.config.schema import Config
from isograd.engine.admission import require_admissible
from isograd.engine.folder_lock import FolderBusy
from isograd.engine.run_folder import RunFolder, outcome_of
from isograd.launch.environment import process_from_environment


def train(config: Config) -> None:
    folder = RunFolder(config.run_dir)
    require_admissible(config)
    earlier = folder.attempt()
    try:
        run_on_ranks("isograd.engine.training:train", config, resumable=True)
    except FolderBusy:
        raise
    except BaseException as error:
        if config.cluster.nproc > 1 and process_from_environment() is None and folder.attempt() != earlier:
            # A killed rank reports nothing, and its peers see only a closed connection.
            with contextlib.suppress(OSError):
                folder.finish(*outcome_of(error))
        raise
