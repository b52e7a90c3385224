"""`isograd verify OVERRIDES`."""

from isograd.commands.ranks import run_on_ranks
from isograd.config.schema import Config


def verify(config: Config) -> None:
    run_on_ranks("isograd.engine.verification:verify", config)
