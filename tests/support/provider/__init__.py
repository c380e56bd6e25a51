"""An OpenAI-compatible server on loopback, which keeps a ledger and can be told to misbehave.

    with FakeProvider(delay=0.2) as provider:
        provider.base_url, provider.env        # OPENAI_BASE_URL and OPENAI_API_KEY
        provider.script = lambda request: error(500) if request.attempt == 1 else None
        provider.ledger, provider.cost, provider.peak_in_flight, provider.refusals

A script is given each Request, on the server's thread, and must not block. It returns None for
the default reply, a str for the model's text, a dict for a JSON verdict, or one of Say, Vectors,
Raw, error(...), HANG and DROP.

As a process: `python -m tests.support.provider --help`. It prints its base URL once it listens.
`GET /summary` and `GET /ledger` read the ledger, and `POST /reset` empties it.
"""

from tests.support.provider.content import embed, fill
from tests.support.provider.scripts import (
    DROP,
    HANG,
    Raw,
    Request,
    Say,
    Vectors,
    content_filter,
    context_too_long,
    error,
    in_turn,
    no_credit,
)
from tests.support.provider.server import API_KEY, Entry, FakeProvider

__all__ = [
    "API_KEY",
    "DROP",
    "HANG",
    "Entry",
    "FakeProvider",
    "Raw",
    "Request",
    "Say",
    "Vectors",
    "content_filter",
    "context_too_long",
    "embed",
    "error",
    "fill",
    "in_turn",
    "no_credit",
]
