"""Reads the causes that release 0.1.0 kept only in its messages, for migration 0004 and import."""

import re

_OF_THE_TARGET = re.compile(
    r" raised \w+: |returned a mapping without the key|^The target's (answer|context) must be"
    r"|Check `response\.|For plain text, set `response|Give the final `url`"
    r"|Raise max_output_tokens"
)


def was_user_fault(reason: str, kind: str | None) -> bool:
    """Whether the user's code or settings failed. `kind` is the metric's, or None for a target."""
    if kind is None:
        return _OF_THE_TARGET.search(reason) is not None
    return ":" in kind and reason.startswith((f"{kind} raised ", f"{kind}: "))
