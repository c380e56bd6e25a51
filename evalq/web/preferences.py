"""The judge's comparison that `max_preference_drop` needs, for the runs that a server queued."""

from dataclasses import replace

from evalq.web.service import Service
from evalq_core.analysis.gate.result import GateResult
from evalq_core.errors import InputError
from evalq_core.loading.overrides import Overrides
from evalq_core.planning.preference import plan_preference
from evalq_core.spec.derived import PREFERENCE, group_for
from evalq_core.store.runs import get_run, list_runs
from evalq_core.store.schema.tables import Run


def awaits_preference(gate: GateResult) -> bool:
    """Whether the gate lacks a preference, and has not failed without it."""
    lacking = [check.rule for check in gate.checks if check.verdict == "incomplete"]
    return gate.verdict == "incomplete" and "preference" in lacking


def preference_for(service: Service, run: Run) -> Run | None:
    """The preference run that the gate awaits, started once however many servers ask.

    It may spend what the run left of its cap. Raises InputError if it cannot start.
    """
    gate = service.gate(run)
    if gate.baseline is None or not awaits_preference(gate):
        return None
    group = group_for(PREFERENCE, gate.baseline.id, run.id)
    for judged in list_runs(service.database, group=group):
        if judged.trigger_key:
            return judged
    left = None if run.max_cost is None else run.max_cost - run.spent - run.presumed
    if left is not None and left <= 0:
        raise InputError(f"Run {run.id} left nothing of its cap for the judge. Raise `max_cost`.")
    baseline = get_run(service.database, gate.baseline.id)
    plan = plan_preference(service.database, baseline, run, Overrides(max_cost=left))
    keyed = replace(plan.runs[0], trigger_key=group)
    return service.engine.start(replace(plan, runs=[keyed]))[0]
