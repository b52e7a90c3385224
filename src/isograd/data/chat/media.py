"""Find the bytes of an image or a video that a record names."""

import base64
import errno
import http.client
import urllib.error
import urllib.parse
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from isograd.data.decoding import MAX_FILE_BYTES
from isograd.data.sources import BadSample
from isograd.errors import IsogradError

_TIMEOUT_S = 60
_ATTEMPTS = 3


@dataclass(frozen=True)
class Access:
    root: Path  # of relative paths
    outside: bool
    remote: bool

    def find(self, place: object) -> Path | bytes:
        """Raises `BadSample` with the rest of a sentence."""
        if not isinstance(place, str) or not place:
            raise BadSample("has no path or URL")
        scheme = place[:8].partition(":")[0].lower() if ":" in place[:8] else ""
        if scheme == "data":
            return _inline(place)
        if scheme in ("http", "https"):
            if not self.remote:
                raise BadSample("is a remote URL, and data.media.allow_remote is off")
            return _download(place)
        if scheme == "file":
            place = urllib.parse.unquote(place[5:].removeprefix("//"))
        elif "://" in place:
            raise BadSample("is a URL of an unknown kind")
        try:
            return self._file(place)
        except ValueError as error:
            raise BadSample("is no valid path") from error
        except (OSError, RuntimeError) as error:
            if getattr(error, "errno", errno.ELOOP) in (errno.ELOOP, errno.ENAMETOOLONG, errno.EACCES):
                raise BadSample(f"cannot be opened: {getattr(error, 'strerror', error)}") from error
            raise

    def _file(self, name: str) -> Path:
        for spelling in (name, name.replace("\\", "/")):  # a file written on Windows
            path = (self.root / spelling).resolve()
            if not (self.outside or path.is_relative_to(self.root.resolve())):
                raise BadSample(f"lies outside {self.root}; set data.media.root, or data.media.allow_outside=true")
            if path.is_file():
                return path
        raise BadSample(f"does not exist in {self.root}")


def _inline(url: str) -> bytes:
    head, _, body = url.partition(",")
    try:
        if not head.lower().endswith(";base64"):
            raise ValueError("its data URL does not say ;base64")
        body = "".join(body.split())
        return base64.b64decode(body + "=" * (-len(body) % 4), altchars=b"-_", validate=True)
    except ValueError as error:
        raise BadSample(f"is not valid base64 ({error})") from error


def _download(url: str) -> bytes:
    """Only a lasting failure makes a bad sample: one that is left out by chance would make the run depend on chance."""
    for _ in range(_ATTEMPTS):
        try:
            with urllib.request.urlopen(url, timeout=_TIMEOUT_S) as response:
                if len(content := response.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
                    raise BadSample(f"is over the limit of {MAX_FILE_BYTES:,} bytes")
                return content
        except (ValueError, http.client.InvalidURL) as error:
            raise BadSample("is no valid URL") from error
        except (OSError, http.client.HTTPException) as error:
            if isinstance(error, urllib.error.HTTPError) and error.code in (400, 401, 403, 404, 410):
                raise BadSample(f"is not served (HTTP {error.code})") from error
            failure = error
    raise IsogradError(f"{url[:300]} cannot be fetched, in {_ATTEMPTS} attempts: {failure}.")
