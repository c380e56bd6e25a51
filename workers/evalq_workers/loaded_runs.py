"""What a worker keeps of each run that it is working on."""

import threading
from collections import defaultdict

from evalq_core.errors import InputError
from evalq_core.metrics.base import Metric
from evalq_core.planning.steps import load_metric, load_target
from evalq_core.store.database import Database
from evalq_core.store.runs import active_runs, get_run
from evalq_core.store.schema.tables import ANSWER, Run
from evalq_core.targets.base import Target
from evalq_workers.breaker import Breaker
from evalq_workers.forecast import Forecast


class LoadedRun:
    """A run with its target and metrics. Once not `active` it stays so: a resume loads afresh."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.active = True
        mean_cost = run.spent / max(1, run.calls - run.refusals)
        self.forecasts: dict[str, Forecast] = defaultdict(lambda: Forecast(mean_cost))
        self.breakers: dict[str, Breaker] = defaultdict(lambda: Breaker(run.cases))
        self.servers: set[tuple[str, str]] = set()
        self.noted = set(run.notes)
        self._steps: dict[str, Target | Metric | str] = {}
        self._lock = threading.Lock()

    def step(self, name: str) -> Target | Metric:
        """A step's target or metric. Raises InputError if this worker's code is not the run's."""
        with self._lock:
            if name not in self._steps:
                try:
                    config = self.run.config
                    step = load_target(config) if name == ANSWER else load_metric(config, name)
                    self._steps[name] = step
                except InputError as error:
                    self._steps[name] = str(error)
            found = self._steps[name]
        if isinstance(found, str):
            raise InputError(found)
        return found


class LoadedRuns:
    """The runs that a worker has loaded, by id."""

    def __init__(self, database: Database, owner: str | None) -> None:
        self._database = database
        self._owner = owner
        self._runs: dict[str, LoadedRun] = {}
        self._lock = threading.Lock()

    def get(self, run_id: str, resumes: int) -> LoadedRun:
        with self._lock:
            loaded = self._runs.get(run_id)
            if loaded is None or not loaded.active or loaded.run.resumes < resumes:
                if loaded is not None:
                    loaded.active = False
                loaded = self._runs[run_id] = LoadedRun(get_run(self._database, run_id))
            return loaded

    def refresh(self) -> list[Run]:
        """Stops the work on runs that were paused or cancelled elsewhere, and lists the rest."""
        known = list(self._runs.values())
        runs = [run for run in active_runs(self._database) if run.owner == self._owner]
        going = {run.id for run in runs}
        with self._lock:
            for loaded in known:
                if loaded.run.id not in going:
                    loaded.active = False
                    if self._runs.get(loaded.run.id) is loaded:
                        del self._runs[loaded.run.id]
        return runs
