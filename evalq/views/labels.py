"""What runs are called, and the margin in which a fact is named."""

from typing import Protocol

_MARGIN = 9


class Labelled(Protocol):
    @property
    def benchmark(self) -> str: ...
    @property
    def model(self) -> str | None: ...
    @property
    def prompt_version(self) -> str | None: ...


def target_of(run: Labelled) -> str:
    """A target's name, as `gpt-5.6-terra v2` or `recorded v2`."""
    return " ".join(part for part in (run.model or "recorded", run.prompt_version) if part)


def title_of(run: Labelled) -> str:
    return f"{run.benchmark} ({target_of(run)})"


def margin(name: str = "") -> str:
    return name.ljust(_MARGIN)
