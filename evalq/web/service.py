"""What the routes and the pages ask of evalq."""

import time
from collections.abc import Sequence
from typing import Self

from evalq.engine import Engine
from evalq.web.verdicts import Verdicts
from evalq_core.analysis.gate.result import GateResult, Verdict
from evalq_core.errors import InputError, NotFound
from evalq_core.jsontext import digest
from evalq_core.planning.stored_benchmarks import Trigger, plan_trigger
from evalq_core.settings import Settings
from evalq_core.store.creation import new_id
from evalq_core.store.runs import find_run, list_runs
from evalq_core.store.schema.tables import Run, StoredBenchmark
from evalq_core.store.service.benchmarks import get_benchmark, spec_of
from evalq_core.store.service.deploys import is_outdated

# A list of runs may spend this long on the missing verdicts of runs up to this size.
_LIST_SECONDS = 0.5
_SMALL_RUN_TASKS = 20_000


class Conflict(InputError):
    """An error for a well-formed request that does not fit what has already happened."""


class Service:
    """The server's engine and verdicts, shared by threads. With no broker, it has a worker."""

    def __init__(self, settings: Settings, concurrency: int | None = None) -> None:
        self.settings = settings
        self.engine = Engine(settings, concurrency)
        self.database = self.engine.database
        # Made now, since threads may not share an engine that has no producer yet.
        self.producer = self.engine.producer()
        self._verdicts = Verdicts(self.database)

    def benchmark(self, name: str) -> StoredBenchmark:
        return get_benchmark(self.database, name)

    def find(self, reference: str) -> Run:
        """Finds a run as `find_run` does, but a miss does not name the database."""
        try:
            return find_run(self.database, reference)
        except NotFound:
            raise NotFound(f"There is no run {reference[:200]!r}.") from None

    def start(
        self,
        name: str,
        *,
        commit: str | None = None,
        environment: str | None = None,
        idempotency_key: str | None = None,
    ) -> list[Run]:
        """Queues one run for each of a stored benchmark's targets, once for each key."""
        stored = self.benchmark(name)
        spec = spec_of(stored)
        listed = spec.require_environment(environment) if environment else None
        group_id = digest([name, idempotency_key])[:16] if idempotency_key else new_id()
        trigger = Trigger("request", group_id, name, commit, listed)
        runs = list_runs(self.database, group=group_id)[::-1] or self.launch(trigger)
        same_place = (runs[0].environment or "").casefold() == (listed or "").casefold()
        if runs[0].commit != commit or not same_place:
            raise Conflict(
                f"That Idempotency-Key started run {runs[0].id}, for another commit or "
                "environment. Use a new key."
            )
        # An earlier request with this key was cut off between two targets.
        if len(runs) < len(spec.targets) and stored.updated_at <= runs[0].created_at:
            return self.launch(trigger)
        return runs

    def launch(self, trigger: Trigger) -> list[Run]:
        return self.engine.start(plan_trigger(self.database, trigger))

    def resume(self, run: Run, max_cost: float | None = None, retry_errors: bool = False) -> Run:
        try:
            return self.engine.resume(run, max_cost=max_cost, retry_errors=retry_errors)
        except InputError as error:
            if run.is_active or is_outdated(self.database, run):
                raise Conflict(str(error)) from None
            raise

    def gate(self, run: Run) -> GateResult:
        """Gates the run as it is now, however long ago `run` was read."""
        return self._verdicts.gate(run.id)

    def verdict(self, run: Run) -> Verdict | None:
        return self.verdicts([run]).get(run.id)

    def verdicts(self, runs: Sequence[Run]) -> dict[str, Verdict]:
        """Verdicts by run id, for lists: none for unfinished runs, or where it would be slow."""
        deadline = time.monotonic() + _LIST_SECONDS
        found: dict[str, Verdict] = {}
        for run in runs:
            is_cheap = run.status == "complete" and run.tasks_total <= _SMALL_RUN_TASKS
            if verdict := self._verdicts.known(run):
                found[run.id] = verdict
            elif is_cheap and time.monotonic() < deadline:
                found[run.id] = self.gate(run).verdict
        return found

    def close(self) -> None:
        """Waits for the calls in flight. Unfinished runs stay as they are, to be taken up."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
