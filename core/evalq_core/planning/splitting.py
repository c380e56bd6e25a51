"""Plans a run of recorded answers for each part of a split dataset."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from evalq_core.cases.dataset import Dataset
from evalq_core.errors import InputError
from evalq_core.planning.plan import Plan


def plan_parts(parts: Mapping[str, Dataset], plan: Callable[[Dataset], Plan]) -> list[Plan]:
    """Each part's run has the part's name as its model."""
    plans = []
    for name, cases in parts.items():
        try:
            planned = plan(cases)
        except InputError as error:
            raise InputError(f"For the rows of {name!r}: {error}") from None
        if any(run.config.target for run in planned.runs):
            raise InputError(
                "--split-by is for recorded answers, which a target's would replace. "
                "Leave out the target, or break its scores down with --slice."
            )
        plans.append(replace(planned, runs=[replace(run, model=name) for run in planned.runs]))
    return plans
