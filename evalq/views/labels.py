"""What runs are called, and the margin in which a fact is named."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evalq_core.planning.estimate import Estimate
    from evalq_core.record import RunRecord
    from evalq_core.store.runs import Run

_MARGIN = 9


def target_of(run: "Run | RunRecord | Estimate") -> str:
    """A target's name, as `gpt-5.6-terra v2` or `recorded v2`."""
    return " ".join(part for part in (run.model or "recorded", run.prompt_version) if part)


def title_of(run: "Run | RunRecord | Estimate") -> str:
    return f"{run.benchmark} ({target_of(run)})"


def margin(name: str = "") -> str:
    return name.ljust(_MARGIN)
