"""Who may make a request, and how large it may be. Both are settled before a body is parsed."""

import hmac
import urllib.parse
from typing import Any

from fastapi.responses import JSONResponse

from isograd.config.serving import is_loopback


def refusal(status: int, message: str) -> JSONResponse:
    """In SGLang's form and in OpenAI's at once."""
    return JSONResponse({"success": False, "message": message, "error": {"message": message, "code": status}}, status)


class Guard:
    def __init__(self, app: Any, api_key: str | None, max_bytes: int) -> None:
        self._app = app
        self._api_key = api_key
        self._max_bytes = max_bytes

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return
        if refused := self._refusal_of(scope):
            await refused(scope, receive, send)
            return
        body, message = bytearray(), {"more_body": True}
        while message.get("more_body"):
            if (message := await receive())["type"] != "http.request":
                return
            body += message.get("body", b"")
            if len(body) > self._max_bytes:
                await refusal(413, f"The request is over the limit of {self._max_bytes:,} bytes.")(scope, receive, send)
                return
        unread = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Any:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)

    def _refusal_of(self, scope: Any) -> JSONResponse | None:
        headers = dict(scope["headers"])
        if self._api_key:
            given = headers.get(b"authorization", b"")
            known = scope["path"] == "/health" or hmac.compare_digest(given, f"Bearer {self._api_key}".encode())
            return None if known else refusal(401, "The API key is missing or wrong.")
        try:  # a web page can reach the loopback too
            host = urllib.parse.urlsplit("//" + headers.get(b"host", b"localhost").decode()).hostname or ""
        except ValueError:
            host = ""
        return None if is_loopback(host) and b"origin" not in headers else refusal(403, "This needs an API key.")
