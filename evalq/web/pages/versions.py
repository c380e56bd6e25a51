"""Tells apart the things under test, which a model's name alone does not."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from evalq.reports.wording import excerpt
from evalq_core.jsontext import to_json
from evalq_core.store.schema.tables import Run
from evalq_core.store.target_settings import target_settings


class Version(NamedTuple):
    """One thing under test. `settings` words those that differ from a namesake's."""

    model: str | None
    prompt_version: str | None
    environment: str
    settings: str = ""
    # The same in full, since `settings` is cut short.
    key: str = ""

    @property
    def name(self) -> str:
        parts = self.model or "Recorded answers", self.prompt_version, self.particulars
        return " · ".join(filter(None, parts))

    @property
    def particulars(self) -> str:
        """What its model and prompt version leave unsaid."""
        return " · ".join(filter(None, (self.settings, self.environment)))


def versions_of(runs: Iterable[Run]) -> dict[str, Version]:
    """Each run's version, by its id."""
    spellings: dict[str, str] = {}
    namesakes: dict[Version, dict[str, dict[str, Any]]] = defaultdict(dict)
    for run in runs:
        place = spellings.setdefault((run.environment or "").casefold(), run.environment or "")
        namesakes[Version(run.model, run.prompt_version, place)][run.id] = target_settings(run)
    versions = {}
    for version, by_run in namesakes.items():
        names = dict.fromkeys(name for settings in by_run.values() for name in settings)
        differing = [
            name for name in names if len({to_json(own.get(name)) for own in by_run.values()}) > 1
        ]
        for run_id, settings in by_run.items():
            own = {name: settings.get(name) for name in differing}
            words = ", ".join(f"{name} {_worded(value)}" for name, value in own.items())
            versions[run_id] = version._replace(settings=words, key=to_json(own) if own else "")
    return versions


def lines_of(runs: Sequence[Run]) -> dict[str, Version]:
    """The line of a trend that each run is on, by its id.

    A model's versions follow one another on one line in each environment. Those that were ever
    started together are rivals, and each has a line of its own.
    """
    versions = versions_of(runs)
    models = {id_: Version(each.model, None, each.environment) for id_, each in versions.items()}
    started = Counter((run.group_id, models[run.id]) for run in runs)
    with_rivals = {model for (_, model), times in started.items() if times > 1}
    return {id_: versions[id_] if model in with_rivals else model for id_, model in models.items()}


def _worded(value: Any) -> str:
    if value is None:
        return "unset"
    return f"“{excerpt(value, 40)}”" if isinstance(value, str) else excerpt(to_json(value), 40)
