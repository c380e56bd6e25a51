"""What a provider's error means for the task, the case or the run."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, Self

from evalq_core.errors import (
    CaseFailed,
    ContextTooLong,
    EvalqError,
    Rejected,
    RunBlocked,
    TransientError,
)
from evalq_core.providers.endpoint import Endpoint
from evalq_core.providers.scrub import excerpt

_NO_CREDIT = re.compile(
    r"insufficient_quota|billing_not_active|billing_hard_limit|credit balance is too low"
)
_BAD_KEY = re.compile(r"invalid_api_key|api key not valid|valid api key|incorrect api key")
_NO_MODEL = re.compile(
    r"model_not_found|invalid[_ ]model|unknown model|\bmodel\b.{0,120}(does not exist|not found)"
)
_TOO_LONG = re.compile(
    r"context[_ ](length|size|window)|(prompt|input) is too (long|large)|string_above_max_length"
    r"|maximum (input|prompt) length|input token count.{0,40}exceeds|too large for model"
    r"|reduce the length of the messages"
)
_FILTERED = re.compile(r"content[_ ](filter|policy|management)|invalid_prompt|moderation|flagged")
_NO_ROUTE = re.compile(r"(unknown|unsupported|invalid|unrecognized) (request )?(url|path|endpoint)")


@dataclass(frozen=True, slots=True)
class Fault:
    """An error reply. `words` is its code, type and message in lower case, for matching."""

    status: int
    message: str
    words: str
    param: str | None
    retry_after: float | None

    @classmethod
    def read(cls, status: int, text: str, headers: Mapping[str, str], secrets: list[str]) -> Self:
        error = _error_in(text)
        said = error.get("message") or error.get("detail") or text
        message = excerpt(said if isinstance(said, str) else json.dumps(said), secrets)
        words = f"{error.get('code')} {error.get('type')} {message}".lower()
        param = error.get("param")
        param = param if isinstance(param, str) else None
        return cls(status, message, words, param, retry_after(headers))

    @property
    def is_rate_limit(self) -> bool:
        return self.status == 429 and not (self._is_no_credit or "request too large" in self.words)

    @property
    def is_bad_request(self) -> bool:
        return self.status in (400, 422)

    @property
    def is_too_long(self) -> bool:
        if self.is_bad_request:
            return _TOO_LONG.search(self.words) is not None
        # llama.cpp's server answers an over-long text to embed with a 500.
        return self.status == 413 or (self.status == 500 and "input is too large" in self.words)

    @property
    def is_no_route(self) -> bool:
        if self.is_bad_request:
            return _NO_ROUTE.search(self.words) is not None
        return self.status in (404, 405, 501) and "model_not_found" not in self.words

    @property
    def _is_no_credit(self) -> bool:
        return self.status == 402 or _NO_CREDIT.search(self.words) is not None

    def error(self, model: str, endpoint: Endpoint) -> EvalqError:
        said = f"HTTP {self.status}: {self.message}"
        if self.is_too_long:
            return ContextTooLong(f"The text is too long for {model} ({said})")
        if self.status in (400, 403, 422) and _FILTERED.search(self.words):
            return CaseFailed(f"The content filter of {model} refused this case ({said})")
        if fix := self._fix_for_the_run(model, endpoint):
            return RunBlocked(f"{fix} ({said})")
        if self.status in (408, 409, 425) or self.status >= 500 or self.is_rate_limit:
            return TransientError(f"{model} failed ({said})", self.retry_after)
        if self.status == 429:
            return CaseFailed(f"This request can never fit the token limit of {model} ({said})")
        return Rejected(f"{model} rejected the request ({said})")

    def _fix_for_the_run(self, model: str, endpoint: Endpoint) -> str | None:
        url, variable = endpoint.base_url, endpoint.key_variable
        if self._is_no_credit:
            return f"The account at {url} has no credit left. Add some, or raise its spend limit"
        if self.status in (401, 403) or (self.is_bad_request and _BAD_KEY.search(self.words)):
            if variable is None:
                return f"{url} needs a key for {model}. Name its variable in `api_key_env`"
            if not endpoint.key:
                return f"{url} needs a key for {model}. Set {variable}"
            return f"{url} refused the key in {variable} for {model}. Check that key"
        if self.status in (404, 405, 501) or (self.is_bad_request and _NO_MODEL.search(self.words)):
            return f"{url} does not serve {model}. Check `model`, and `base_url` or OPENAI_BASE_URL"
        if 300 <= self.status < 400:
            return f"{url} redirects. Give the final address in `base_url` or OPENAI_BASE_URL"
        return None


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a reply asks us to wait, if it asks in a form that makes sense."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        seconds = _seconds(headers.get(name, ""), unit)
        if seconds is not None and math.isfinite(seconds):
            return max(seconds, 0)
    return None


def _seconds(value: str, unit: float) -> float | None:
    try:
        return float(value) * unit
    except ValueError:
        pass
    try:
        return (parsedate_to_datetime(value) - datetime.now(UTC)).total_seconds()
    except (ValueError, TypeError, OverflowError):
        return None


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
