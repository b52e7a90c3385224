"""What every task does about its data."""

import logging
from collections.abc import Sequence

import torch

from isograd.comm import gather_objects, is_main, node_group
from isograd.comm.agreeing import on_all_ranks
from isograd.config.schema import Config
from isograd.data.loader import Loader
from isograd.data.samples import Skipped
from isograd.data.sources import Source
from isograd.errors import IsogradError
from isograd.launch import signals
from isograd.launch.lifetime import serve_starter

NO_EVALUATION = "There is no evaluation data, so evaluation is skipped. Set data.eval_path to have it."
_SKIPPED_SHOWN = 10

log = logging.getLogger(__name__)


def build_loader(config: Config, device: torch.device) -> Loader:
    return Loader(
        config.data.workers, device.type == "cuda", config.cluster.start_method, signals.blocked, serve_starter
    )


def agreed_fingerprint(source: Source, config: Config) -> str:
    """Nodes with different copies of the data would train on a batch that no single process would see. Collective."""
    reads = is_main(node_group()) or not config.data.shared
    prints = on_all_ranks(lambda: f"{len(source):,} samples, digest {source.fingerprint()[:16]}" if reads else None)
    settings = gather_objects(f"batch {config.train.batch_size}, seed {config.seed}")
    seen = [f"{own or prints[0]}, {setting}" for own, setting in zip(prints, settings, strict=True)]
    for rank, view in enumerate(seen):
        if view != seen[0]:
            raise IsogradError(f"The ranks disagree on the data. Rank 0 has {seen[0]}; rank {rank} has {view}.")
    return str(prints[0])


def tell_of_unevaluated(skipped: Sequence[Skipped], told_of: set[int]) -> None:
    """Of each sample once."""
    new = [bad for bad in skipped if bad.sample not in told_of]
    told_of.update(bad.sample for bad in new)
    for number, bad in enumerate(new):
        log.log(logging.WARNING if number < _SKIPPED_SHOWN else logging.DEBUG, "Not evaluated: %s.", bad)
    if len(new) > _SKIPPED_SHOWN:
        log.warning("%s evaluation samples are left out in all. A run's logs list them.", f"{len(new):,}")
