"""The settings of `isograd serve`."""

import ipaddress
from dataclasses import dataclass, field

KEY_VARIABLE = "ISOGRAD_API_KEY"


@dataclass(frozen=True)
class ServeConfig:
    folder: str
    host: str = "127.0.0.1"
    port: int = 30000
    tp: int = 1
    dtype: str | None = None
    api_key: str | None = field(default=None, repr=False)
    allowed_folders: tuple[str, ...] = ()
    max_request_mb: float = 16.0
    timeout_s: float = 300.0
    has_weights: bool = True


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
