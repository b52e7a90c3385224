"""Run the reader once per machine. Its other ranks and all loader workers map that one copy."""

from functools import partial

from isograd.comm.shared_memory import Shared, Unshareable, share_on_node
from isograd.config.schema import DataConfig
from isograd.config.targets import search_working_directory
from isograd.data.sources import Image, PairSource, Splits, open_splits
from isograd.errors import ConfigError


def open_splits_on_node(config: DataConfig) -> Splits:
    """Collective."""
    if not config.shared:
        return open_splits(config)
    search_working_directory()
    try:
        shared = share_on_node(partial(open_splits, config))
    except Unshareable as error:
        raise ConfigError("data.shared", f"{error} With data.shared=false every rank runs the reader.") from error
    return Splits(*(_SharedSource(shared, part) for part, source in enumerate(shared.value) if source is not None))


class _SharedSource(PairSource):
    """Pickles as a file descriptor, so that spawned workers map the data too."""

    def __init__(self, shared: Shared[Splits], part: int) -> None:
        self._shared = shared
        self._part = part
        self.class_prompts = self._source.class_prompts

    @property
    def _source(self) -> PairSource:
        source = self._shared.value[self._part]
        assert source is not None
        return source

    def __len__(self) -> int:
        return len(self._source)

    def image(self, index: int) -> Image:
        return self._source.image(index)

    def caption(self, index: int) -> str:
        return self._source.caption(index)

    def label(self, index: int) -> int:
        return self._source.label(index)

    def image_name(self, index: int) -> str:
        return self._source.image_name(index)

    def fingerprint(self) -> str:
        return self._source.fingerprint()
