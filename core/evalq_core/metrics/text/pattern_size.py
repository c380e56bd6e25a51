"""A limit on a pattern's size, since compiling one writes out each repeat that it requires."""

import re

MOST_ITEMS = 100_000
_TOKEN = re.compile(
    r"\{(\d{1,20})(?:,\d*)?\}|\\[A-Za-z]\{[^}]*\}|\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\S"
)


def check_size(pattern: str) -> None:
    """Raises ValueError if the pattern's repeats, multiplied out, come to too many items."""
    groups, last = [0], 0
    for token in _TOKEN.finditer(pattern):
        if token[0] == "(":
            groups.append(0)
            continue
        if token[1]:
            groups[-1] -= last
            last *= max(1, int(token[1]))
        else:
            last = groups.pop() if token[0] == ")" and len(groups) > 1 else 1
        groups[-1] += last
        if groups[-1] > MOST_ITEMS:
            raise ValueError(f"its repeats come to over {MOST_ITEMS:,} items. Use smaller counts")
