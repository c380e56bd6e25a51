"""The run that each benchmark is gated against, in each environment."""

from collections.abc import Iterable
from contextlib import suppress

from sqlalchemy import select

from evalq_core.errors import InputError, NotFound
from evalq_core.store.database import Database
from evalq_core.store.runs import get_run, require_benchmark_run
from evalq_core.store.schema.tables import BASELINES, RUNS, Run


def pin_baseline(database: Database, run: Run, environment: str | None = None) -> None:
    """Pins the run as the baseline of its own environment, unless another is named."""
    require_benchmark_run(run, "a baseline")
    if run.status != "complete":
        raise InputError(f"Run {run.id} is {run.status}. Only a complete run can be a baseline.")
    if stop := run.stopped_early:
        raise InputError(
            f"Run {run.id} stopped after {stop.after:,} of {run.cases:,} cases, and a baseline "
            f"needs them all. Finish it with `evalq resume {run.id}`."
        )
    place = environment or run.environment or ""
    # One that is pinned already keeps its spelling, so that it is replaced.
    place = _spelling(pinned_baselines(database, run.benchmark), place)
    row = {"benchmark": run.benchmark, "environment": place, "run_id": run.id}
    database.put(BASELINES, row, "run_id")


def pinned_baselines(database: Database, benchmark: str) -> dict[str, str]:
    """Run ids by environment; the one for no environment is under ""."""
    query = select(BASELINES.c.environment, BASELINES.c.run_id)
    return dict(database.rows(query.where(BASELINES.c.benchmark == benchmark)))


def baseline_under_another_name(database: Database, run: Run) -> Run | None:
    """The newest pinned run of another benchmark that has this run's questions and metrics."""
    query = (
        select(RUNS.c.id)
        .where(RUNS.c.id.in_(select(BASELINES.c.run_id)), RUNS.c.benchmark != run.benchmark)
        .where(RUNS.c.dataset_fingerprint == run.dataset_fingerprint)
        .order_by(RUNS.c.created_at.desc())
    )
    pinned = (get_run(database, run_id) for run_id in database.scalars(query))
    metrics = {*run.config.metric_names}
    return next((each for each in pinned if {*each.config.metric_names} == metrics), None)


def baseline_for(database: Database, run: Run) -> Run | None:
    """The pinned baseline. A run that stopped early keeps the one that it was decided against."""
    if stop := run.stopped_early:
        with suppress(NotFound):
            return get_run(database, stop.baseline) if stop.baseline else None
        return None
    return pinned_baseline(database, run.benchmark, run.environment)


def pinned_baseline(database: Database, benchmark: str, environment: str | None) -> Run | None:
    """The baseline of the environment, or else the benchmark's general one."""
    pinned = pinned_baselines(database, benchmark)
    run_id = pinned.get(_spelling(pinned, environment or "")) or pinned.get("")
    return get_run(database, run_id) if run_id else None


def _spelling(known: Iterable[str], environment: str) -> str:
    return next((own for own in known if own.casefold() == environment.casefold()), environment)
