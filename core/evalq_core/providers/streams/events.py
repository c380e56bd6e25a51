"""The events of a reply that is server-sent events or newline-delimited JSON."""

import codecs
import json
import re
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from httpx2 import Response

SSE = "text/event-stream"
DONE = "[DONE]"
_JSON_LINES = re.compile(r"application/(x-)?(nd-?json|jsonl|json-?lines|stream\+json)")


class Event(NamedTuple):
    """`value` is the data as JSON, or None if it is not. `at` is by `time.perf_counter`."""

    name: str
    data: str
    value: Any
    at: float

    @property
    def fields(self) -> dict[str, Any]:
        return self.value if isinstance(self.value, dict) else {}

    @property
    def error(self) -> dict[str, Any] | None:
        """The error that the event reports, as an object with a `message`."""
        fields = self.fields
        said = fields.get("error")
        if not (said or self.name == "error" or fields.get("type") in ("error", "abort")):
            return None
        if isinstance(said, dict):
            return said
        return {"message": said or fields.get("errorText") or self.data, **fields}


class CutShort(Exception):
    """A stream ended before its reply did."""


def is_stream(response: "Response") -> bool:
    kind = _media_type(response)
    return response.is_success and (kind == SSE or _JSON_LINES.fullmatch(kind) is not None)


def read_events(response: "Response") -> Iterator[Event]:
    """The events as they arrive, up to `[DONE]`. The transport bounds their size and time."""
    import httpx2

    is_sse, last = _media_type(response) == SSE, b"\n"
    has_ended = False

    def chunks() -> Iterator[bytes]:
        nonlocal last, has_ended
        for number, chunk in enumerate(response.iter_bytes()):
            last = chunk[-1:] or last
            yield chunk if number else chunk.removeprefix(codecs.BOM_UTF8)
        has_ended = True
        yield b"\n\n"  # A parser would drop a last event that has no blank line after it.

    body = httpx2.Response(
        200, headers={"content-type": SSE}, content=chunks(), request=response.request
    )
    if is_sse:
        pairs = ((each.event, each.data) for each in httpx2.EventSource(body, max_event_size=None))
    else:
        pairs = (("message", line) for line in body.iter_lines(None) if line.strip())
    for name, data in pairs:
        event = Event(name, data, _json(data), time.perf_counter())
        if data.strip() == DONE:
            yield event._replace(data=DONE)
            return
        if has_ended and last not in b"\r\n" and event.value is None:
            raise CutShort
        if data or name == "error":
            yield event


def _media_type(response: "Response") -> str:
    kind: str = response.headers.get("content-type", "")
    return kind.partition(";")[0].strip().lower()


def _json(data: str) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None
