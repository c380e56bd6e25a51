"""Reads an error reply, in the codes and wordings of OpenAI and of the servers that copy it."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from evalq_core.providers.faults import Fault, FaultKind, retry_after
from evalq_core.providers.fields import as_object
from evalq_core.providers.scrub import excerpt

BAD_REQUEST = (400, 422)
_NOT_FOUND = (404, 405, 501)
_NO_CREDIT = re.compile(
    r"insufficient_quota|billing_not_active|billing_hard_limit|credit balance is too low"
    r"|credit_balance_exhausted|(spend|usage)_limit_(exceeded|reached)"
)
_LONG_QUOTA = re.compile(r"per[ _-]?(day|month)|daily|monthly|\b[rt]pd\b")
_TRY_AGAIN = re.compile(r"try again in (?:(\d+)h)?(?:(\d+)m(?!s))?(?:(\d+(?:\.\d+)?)s)?")
_BAD_KEY = re.compile(r"invalid_api_key|api key not valid|valid api key|incorrect api key")
_NO_MODEL = re.compile(
    r"model_not_found|invalid[_ ]model|unknown model|\bmodel\b.{0,120}(does not exist|not found)"
)
_TOO_LONG = re.compile(
    r"context[_ ](length|size|window)|(prompt|input) is too (long|large)|string_above_max_length"
    r"|maximum (input|prompt) length|input token count.{0,40}exceeds|too large for model"
    r"|reduce the length of the messages|maximum (model|sequence) length|too many (input )?tokens"
    r"|(less|fewer) than \d+ tokens|must be <= \d+\. given: \d+ `inputs` tokens"
)
_FILTERED = re.compile(r"content[_ ](filter|policy|management)|invalid_prompt|moderation|flagged")
_NO_ROUTE = re.compile(r"(unknown|unsupported|invalid|unrecognized) (request )?(url|path|endpoint)")


def read_fault(status: int, text: str, headers: Mapping[str, str], secrets: Iterable[str]) -> Fault:
    error = _error_in(text)
    said = _said(error) or text
    if raw := as_object(error.get("metadata")).get("raw"):  # OpenRouter wraps its provider's error.
        raw = raw if isinstance(raw, str) else json.dumps(raw)
        error = _error_in(raw)
        said = f"{said}: {_said(error) or raw}"
    message = excerpt(said, secrets)
    words = f"{error.get('code')} {error.get('type')} {message}".lower()
    param = error["param"] if isinstance(error.get("param"), str) else None
    no_route = status in _NOT_FOUND and "model_not_found" not in words
    no_route |= status in BAD_REQUEST and _NO_ROUTE.search(words) is not None
    kind, wait = _kind(status, words), retry_after(headers)
    if kind == "rate_limit" and _is_long_quota(f"{words} {error.get('details')}".lower(), wait):
        kind = "quota"
    return Fault(kind, status, message, words, param, wait, no_route)


def _said(error: dict[str, Any]) -> str:
    said = error.get("message") or error.get("detail") or ""
    return said if isinstance(said, str) else json.dumps(said)


def _is_long_quota(words: str, wait: float | None) -> bool:
    """A daily limit that refills as it goes may ask for a short wait, which is worth making.

    Gemini's `retryDelay` is not read: it is under a minute even when the day's quota is gone.
    """
    if wait is None and (said := _TRY_AGAIN.search(words)):
        hours, minutes, seconds = (float(part or 0) for part in said.groups())
        wait = 3600 * hours + 60 * minutes + seconds
    return _LONG_QUOTA.search(words) is not None and (wait is None or wait > 10)


def _kind(status: int, words: str) -> FaultKind:
    bad = status in BAD_REQUEST
    in_order: dict[FaultKind, object] = {
        # llama.cpp's server answers an over-long text to embed with a 500.
        "too_long": status == 413
        or (bad and _TOO_LONG.search(words))
        or (status == 500 and "input is too large" in words),
        "filtered": (bad or status == 403) and _FILTERED.search(words),
        "no_credit": status == 402 or _NO_CREDIT.search(words),
        "bad_key": status in (401, 403) or (bad and _BAD_KEY.search(words)),
        "no_model": status in _NOT_FOUND or (bad and _NO_MODEL.search(words)),
        "redirect": 300 <= status < 400,
        "over_token_limit": status == 429 and "request too large" in words,
        "rate_limit": status in (429, 498),  # Groq's flex tier is full.
        "transient": status in (408, 409, 425) or status >= 500,
    }
    return next((kind for kind, holds in in_order.items() if holds), "rejected")


def status_within(body: dict[str, Any]) -> int:
    """The real status of a 2xx: a gateway that has already sent one puts it in the body."""
    error = body.get("error")
    if not error or any(body.get(key) for key in ("usage", "status", "choices")):
        return 200
    code = error.get("code") if isinstance(error, dict) else None
    return code if isinstance(code, int) and code >= 400 else 502


def _error_in(text: str) -> dict[str, Any]:
    try:
        body = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    if isinstance(body, list) and body:  # Gemini
        body = body[0]
    if not isinstance(body, dict):
        return {}
    error = body.get("error") or body
    return error if isinstance(error, dict) else {"message": error}
