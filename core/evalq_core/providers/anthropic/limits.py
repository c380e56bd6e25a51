"""Reads the rate limits in `anthropic-ratelimit-*` headers."""

from collections.abc import Mapping
from datetime import UTC, datetime

from evalq_core.providers.call_context import AnnouncedLimits, Announcement

# `tokens` is whichever limit is the tightest at the moment.
_NAMES = {"requests": ("requests",), "tokens": ("tokens", "input-tokens")}


def read_limits(headers: Mapping[str, str]) -> AnnouncedLimits:
    lowered = {name.lower(): value for name, value in headers.items()}
    limits: AnnouncedLimits = {}
    for kind, names in _NAMES.items():
        for name in names:
            limit, remaining, reset = (
                lowered.get(f"anthropic-ratelimit-{name}-{part}", "")
                for part in ("limit", "remaining", "reset")
            )
            if most := _count(limit):
                limits.setdefault(kind, Announcement(most, _count(remaining), _until(reset)))
    return limits


def _count(text: str) -> float | None:
    return float(text) if text.isdecimal() and len(text) < 16 else None


def _until(moment: str) -> float | None:
    try:
        return max((datetime.fromisoformat(moment) - datetime.now(UTC)).total_seconds(), 0)
    except (ValueError, TypeError):
        return None
