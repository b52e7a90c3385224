"""The trainer's view of its workers, through SGLang's routes."""

import contextlib
import urllib.parse
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from isograd.sync.calls import WorkerError, call, results_of, started

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Facts:
    """The same for as long as a worker lives."""

    tp: int
    dtype: torch.dtype | None  # None: it does not say, and casts what it gets
    on_gpu: bool
    instance: str | None  # None: it is no `isograd serve`


@dataclass(frozen=True)
class Workers:
    urls: Sequence[str]
    timeout_s: float
    api_key: str | None

    def facts(self) -> list[Facts]:
        return results_of(started(partial(self._facts_of, url)) for url in self.urls)

    def ask(
        self, route: str, body: Callable[[int], Any] | dict[str, Any], tolerated: Sequence[int] = ()
    ) -> list[Future[None]]:
        """All at once, without waiting. `body` may depend on the worker's number."""

        def ask(number: int) -> None:
            try:
                own = body(number) if callable(body) else body
                call(self.urls[number], route, own, self.timeout_s, self.api_key)
            except WorkerError as error:
                if error.status not in tolerated:
                    raise

        return [started(partial(ask, number)) for number in range(len(self.urls))]

    def tell(self, route: str, body: dict[str, Any], tolerated: Sequence[int] = ()) -> None:
        results_of(self.ask(route, body, tolerated))

    @property
    def first_host(self) -> str:
        return urllib.parse.urlsplit(self.urls[0]).hostname or ""

    def _facts_of(self, url: str) -> Facts:
        try:
            info = call(url, "/server_info", None, self.timeout_s, self.api_key)
        except WorkerError as error:
            if error.status != 404:
                raise
            info = call(url, "/get_server_info", None, self.timeout_s, self.api_key)  # its older name
        with contextlib.suppress(KeyError, TypeError, ValueError):
            if info.get("dp_size", 1) == info.get("pp_size", 1) == 1:
                on_gpu = info.get("device", "cuda") != "cpu"
                return Facts(int(info["tp_size"]), _DTYPES.get(info.get("dtype")), on_gpu, info.get("isograd_instance"))
        raise WorkerError(f"The worker at {url} must report a tp_size, and have a dp_size and a pp_size of 1.")
