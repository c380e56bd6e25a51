"""What a provider's error means for the task, the case or the run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Literal

from evalq_core.errors import (
    CaseFailed,
    ContextTooLong,
    EvalqError,
    Rejected,
    RunBlocked,
    TransientError,
)
from evalq_core.providers.endpoint import Endpoint

FaultKind = Literal[
    "too_long", "filtered", "no_credit", "bad_key", "no_model", "redirect", "rate_limit",
    "transient", "over_token_limit", "rejected", "quota",
]  # fmt: skip


@dataclass(frozen=True, slots=True)
class Fault:
    """An error reply. `words` is its code, type and message in lower case, for matching."""

    kind: FaultKind
    status: int
    message: str
    words: str
    param: str | None = None
    retry_after: float | None = None
    is_no_route: bool = False  # The server may only lack this path.

    def error(self, model: str, endpoint: Endpoint) -> EvalqError:
        """The error that ends the attempt, the case or the run."""
        return self._error(model, endpoint).with_status(self.status)

    def _error(self, model: str, endpoint: Endpoint) -> EvalqError:
        said = f"HTTP {self.status}: {self.message}"
        if self.kind == "too_long":
            return ContextTooLong(f"The text is too long for {model} ({said})")
        if self.kind == "filtered":
            return CaseFailed(f"The content filter of {model} refused this case ({said})")
        if fix := self._fix_for_the_run(model, endpoint):
            return RunBlocked(f"{fix} ({said})")
        if self.kind in ("transient", "rate_limit"):
            return TransientError(f"{model} failed ({said})", self.retry_after)
        if self.kind == "over_token_limit":
            return CaseFailed(f"This request can never fit the token limit of {model} ({said})")
        return Rejected(f"{model} rejected the request ({said})")

    def _fix_for_the_run(self, model: str, endpoint: Endpoint) -> str | None:
        url, variable = endpoint.base_url, endpoint.key_variable
        if self.kind == "no_credit":
            return f"The account at {url} has no credit left. Add some, or raise its spend limit"
        if self.kind == "quota":
            hours = (self.retry_after or 0) / 3600
            wait = f"{hours:.1f} hours" if hours >= 2 else f"{math.ceil(hours * 60)} min"
            when = f"in {wait}" if hours else "when it is renewed"
            return f"The daily quota of {model}, or a longer one, is used up. Resume {when}"
        if self.kind == "bad_key":
            if variable is None:
                return f"{url} needs a key for {model}. Name its variable in `api_key_env`"
            if not endpoint.key:
                return f"{url} needs a key for {model}. Set {variable}"
            return f"{url} refused the key in {variable} for {model}. Check that key"
        if self.kind == "no_model":
            return f"{url} does not serve {model}. Check `model`, and {endpoint.url_settings}"
        if self.kind == "redirect":
            return f"{url} redirects. Give the final address in {endpoint.url_settings}"
        return None


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a reply asks us to wait, if it asks in a form that makes sense."""
    units = ("retry-after-ms", 0.001), ("retry-after", 1)
    given = (_seconds(headers.get(name, ""), unit) for name, unit in units)
    waits = [max(wait, 0) for wait in given if wait is not None and math.isfinite(wait)]
    # Azure sends 0 milliseconds beside 1 second.
    return next((wait for wait in waits if wait), 0 if waits else None)


def _seconds(value: str, unit: float) -> float | None:
    try:
        return float(value) * unit
    except ValueError:
        pass
    try:
        return (parsedate_to_datetime(value) - datetime.now(UTC)).total_seconds()
    except (ValueError, TypeError, OverflowError):
        return None
