"""Reads the limits that a provider announces in `x-ratelimit-*` headers."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

SECOND = 1
MINUTE = 60
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h|d)")
_LONGEST_VALUE = 40
# In doubt, a limit of this many calls is taken to be for a minute.
_TOO_MANY_FOR_A_SECOND = 600


@dataclass(frozen=True, slots=True)
class Announcement:
    """What one reply says of requests or of tokens. `reset` is in seconds."""

    limit: float
    remaining: float | None
    reset: float | None


def read_announcement(headers: Mapping[str, str], kind: str) -> Announcement | None:
    """`kind` is "requests" or "tokens". The names in `headers` are in lower case."""
    limit = _number(headers.get(f"x-ratelimit-limit-{kind}", ""))
    if limit is None or limit < 1:
        return None
    remaining = _number(headers.get(f"x-ratelimit-remaining-{kind}", ""))
    return Announcement(limit, remaining, _duration(headers.get(f"x-ratelimit-reset-{kind}", "")))


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None


def _duration(text: str) -> float | None:
    if len(text) > _LONGEST_VALUE:
        return None
    parts = _DURATION_PART.findall(text)
    return sum(float(count) * _UNITS[unit] for count, unit in parts) if parts else _number(text)


@dataclass(slots=True)
class Quota:
    """An announced limit. Headers do not name its period, so that is worked out from the resets."""

    limit: float | None = None
    period: int | None = None
    long_reset_seen: bool = False

    @property
    def per_second(self) -> float | None:
        return self.limit / self.period if self.limit and self.period else None

    def hear(self, said: Announcement, call_size: float, last_second: float) -> None:
        """`call_size` and `last_second` are how much one call, and the last second's, took."""
        self.limit = said.limit
        self.long_reset_seen |= said.reset is not None and said.reset > 1.1 * SECOND
        self.period = self._period(said, call_size, last_second)

    def _period(self, said: Announcement, call_size: float, last_second: float) -> int | None:
        if self.long_reset_seen or said.reset is None or said.remaining is None:
            return MINUTE
        used = said.limit - said.remaining
        sixtieth = said.limit / MINUTE
        if said.remaining < sixtieth:  # What is left of this second's part of a minute's limit.
            return self.period or (MINUTE if sixtieth >= call_size else SECOND)
        large = said.limit >= _TOO_MANY_FOR_A_SECOND * call_size
        if large and used > 2 * (last_second + call_size):  # More is gone than a second explains.
            return self.period or MINUTE
        if used > sixtieth + (call_size if self.period == MINUTE else 0):
            return SECOND  # A minute's limit could not give this much back within a second.
        if self.period:
            return self.period
        for period in (MINUTE, SECOND):  # A bucket's reset is the time to refill what was used.
            if used and math.isclose(said.reset, period * used / said.limit, rel_tol=0.02):
                return period
        # A wrong "minute" is sixty times too slow, so a small figure waits for better evidence.
        return MINUTE if large else None
