"""Runs that use the queue without testing a benchmark: those of `prefer` and `draft`.

Each has one metric, over a dataset that was made for it. Its group's id says what it is for.
"""

PREFERENCE, DRAFT = "preference", "draft"
PURPOSES = (PREFERENCE, DRAFT)
# The metadata of a preference run's case that holds BEFORE's answer. Its output is AFTER's.
BEFORE_OUTPUT = "before_output"


def group_for(purpose: str, *ids: str) -> str:
    return "-".join((purpose, *ids))


def purpose_of(group: str) -> str | None:
    """None for the group of a benchmark's own runs."""
    purpose = group.partition("-")[0]
    return purpose if purpose in PURPOSES else None


def ids_in(group: str) -> list[str]:
    return group.split("-")[1:]


def kind_for(purpose: str) -> str:
    """The kind of its metric, which no installed metric's name can be taken for."""
    return f"evalq.{purpose}"
