"""Run the reader once per machine. Its other ranks and all loader workers map that one copy."""

from concurrent.futures import Future
from functools import partial
from typing import Any

from isograd.comm import is_main, node_group
from isograd.comm.agreeing import outlasting_timeouts
from isograd.comm.shared_memory import Shared, Unshareable, share_on_node
from isograd.config.schema import FILES_READER, DataConfig
from isograd.config.targets import search_working_directory
from isograd.data.opening import open_splits
from isograd.data.sources import Source, Splits
from isograd.data.views import View
from isograd.errors import ConfigError


def open_splits_on_node(config: DataConfig) -> Splits:
    """Collective."""
    if not config.shared:
        return open_splits(config)
    search_working_directory()
    try:
        shared = share_on_node(
            _indexed(config).result if config._target_ == FILES_READER else partial(open_splits, config)
        )
    except Unshareable as error:
        raise ConfigError("data.shared", f"{error} With data.shared=false every rank runs the reader.") from error
    return Splits(*(_SharedSource(shared, part) for part, source in enumerate(shared.value) if source is not None))


def _indexed(config: DataConfig) -> Future[Splits]:
    """A first look at a large source may take hours. Collective."""
    outcome, reads = Future[Splits](), is_main(node_group())
    with outlasting_timeouts():
        try:
            if reads:
                outcome.set_result(open_splits(config))
        except Exception as error:
            outcome.set_exception(error)
    return outcome


class _SharedSource(View):
    """Pickles as a file descriptor, so that spawned workers map the data too."""

    def __init__(self, shared: Shared[Splits], part: int) -> None:
        source = shared.value[part]
        assert source is not None
        self._shared, self._part, self._source = shared, part, source
        self.class_names, self.class_prompts = source.class_names, source.class_prompts
        self.shares = getattr(source, "shares", None)

    def __reduce__(self) -> tuple[Any, ...]:
        return _SharedSource, (self._shared, self._part)

    def __len__(self) -> int:
        return len(self._source)

    def fingerprint(self) -> str:
        return self._source.fingerprint()

    def _route(self, index: int) -> tuple[Source, int]:
        return self._source, index
