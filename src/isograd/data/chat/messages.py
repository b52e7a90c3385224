"""Check a record's messages, and bring the spellings in use to one."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from isograd.data.sources import BadSample

MAX_MESSAGES = 2000
MAX_DEPTH = 64
ROLES = ("system", "developer", "user", "assistant", "tool")

_KINDS = {"image": "image", "image_url": "image", "video": "video", "video_url": "video"}


@dataclass(frozen=True)
class MediaPart:
    message: int
    kind: str  # image or video
    place: Any  # a path, a URL, or a PIL image
    max_pixels: int | None


def parse_messages(messages: Any) -> tuple[list[dict[str, Any]], list[MediaPart]]:
    """Copies, up to the last assistant turn. Each content is a list of parts, and media parts hold only their type."""
    if not isinstance(messages, list | tuple) or not all(isinstance(message, Mapping) for message in messages):
        raise BadSample('its "messages" is missing, or is no list of objects')
    if len(messages) > MAX_MESSAGES:
        raise BadSample(f"it has over {MAX_MESSAGES:,} messages")
    replies = [number for number, message in enumerate(messages) if message.get("role") == "assistant"]
    parsed, media = [], list[MediaPart]()
    for number, given in enumerate(messages[: replies[-1] + 1] if replies else messages):
        # Some templates ask whether a key is there, and a table gives every message every key.
        message = {key: plain_copy(value) for key, value in given.items() if value is not None and key != "content"}
        if (role := message.get("role")) not in ROLES:
            raise BadSample(f"message {number} has the unknown role {role!r:.40}; the roles are {', '.join(ROLES)}")
        content = given.get("content")
        parts = content if isinstance(content, list | tuple) else ["" if content is None else content]
        if role == "tool" and not isinstance(content, str | None) and not all(map(_is_part, parts)):
            parts = [json.dumps(plain_copy(content), ensure_ascii=False)]  # a result that was left as data
        message["content"] = [_part(part, number, role, media) for part in parts or [""]]
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [_tool_call(call, number) for call in (calls if isinstance(calls, list) else [0])]
        if isinstance(message.get("reasoning"), str):
            message.setdefault("reasoning_content", message["reasoning"])
        parsed.append(message)
    if not replies:
        raise BadSample("it has no assistant message")
    return parsed, media


def plain_copy(value: Any, depth: int = 0) -> Any:
    """Of JSON's types, and with text that a tokenizer takes."""
    if depth > MAX_DEPTH:
        raise BadSample(f"it is nested over {MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        return {plain_copy(key): plain_copy(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_copy(item, depth + 1) for item in value]
    if isinstance(value, str) and not value.isascii():  # JSON may hold half a surrogate pair
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if not isinstance(value, str | int | float | None):
        raise BadSample(f"it holds a {type(value).__name__}, which JSON does not have")
    return value


def _is_part(part: Any) -> bool:
    return isinstance(part, Mapping) and "type" in part


def _part(part: Any, number: int, role: str, media: list[MediaPart]) -> dict[str, str]:
    if isinstance(part, str):
        part = {"type": "text", "text": part}
    if not isinstance(part, Mapping):
        raise BadSample(f"the content of message {number} is neither text nor a list of parts")
    if (name := part.get("type")) == "text":
        if not isinstance(part.get("text"), str):
            raise BadSample(f'message {number} has a text part with no "text"')
        return {"type": "text", "text": plain_copy(part["text"])}
    if not isinstance(name, str) or name not in _KINDS:
        raise BadSample(f"message {number} has the unknown part type {name!r:.40}; use text, {', '.join(_KINDS)}")
    if role == "assistant":
        raise BadSample(f"message {number} is the assistant's, and can hold only text")
    place: Any = next((part[key] for key in (name, _KINDS[name], "url", "path") if part.get(key) is not None), None)
    max_pixels = part.get("max_pixels")
    if isinstance(place, Mapping):
        place, max_pixels = place.get("url"), max_pixels or place.get("max_pixels")
    if max_pixels is not None and not (type(max_pixels) is int and max_pixels > 0):
        raise BadSample(f"message {number} has max_pixels={max_pixels!r:.40}, which is no whole number above 0")
    media.append(MediaPart(number, _KINDS[name], place, max_pixels))
    return {"type": _KINDS[name]}


def _tool_call(call: Any, number: int) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadSample(f"the tool_calls of message {number} must be a list of functions, each with a name")
    arguments: Any = {} if function.get("arguments") is None else function["arguments"]
    with suppress(TypeError, ValueError, RecursionError):  # servers give them as text, and parse them for templates
        arguments = plain_copy(json.loads(arguments))
    named = {"id": call["id"]} if call.get("id") is not None else {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
