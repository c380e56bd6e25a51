"""Reads the rate limits in `x-ratelimit-*` headers."""

import math
import re
from collections.abc import Mapping

from evalq_core.providers.call_context import AnnouncedLimits, Announcement

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h|d)")
_LONGEST_VALUE = 40


def read_limits(headers: Mapping[str, str]) -> AnnouncedLimits:
    lowered = {name.lower(): value for name, value in headers.items()}
    limits = {}
    for kind in ("requests", "tokens"):
        limit = _number(lowered.get(f"x-ratelimit-limit-{kind}", ""))
        if limit is not None and limit >= 1:
            remaining = _number(lowered.get(f"x-ratelimit-remaining-{kind}", ""))
            reset = _duration(lowered.get(f"x-ratelimit-reset-{kind}", ""))
            limits[kind] = Announcement(limit, remaining, reset)
    return limits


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
