"""Plans a run in which a judge compares two runs' answers, case by case."""

from collections.abc import Iterator

from evalq_core.cases.case import Case
from evalq_core.errors import InputError
from evalq_core.loading.overrides import Overrides
from evalq_core.planning.derived import described, plan_derived
from evalq_core.planning.plan import Plan
from evalq_core.planning.rescoring import require_all_answers
from evalq_core.spec.benchmark import BenchmarkSpec
from evalq_core.spec.derived import BEFORE_OUTPUT, PREFERENCE
from evalq_core.store.database import Database
from evalq_core.store.queries.results import CaseResult, case_keys, case_results
from evalq_core.store.runs import require_benchmark_run
from evalq_core.store.schema.tables import Run
from evalq_core.wording import count


def plan_preference(
    database: Database, before: Run, after: Run, overrides: Overrides, criteria: str | None = None
) -> Plan:
    """The judge is AFTER's, unless `overrides` name one. The answers are copied into the cases."""
    if before.id == after.id:
        raise InputError(f"BEFORE and AFTER are both run {after.id}. Name two runs.")
    for run in (before, after):
        require_benchmark_run(run, "compared by a judge")
        require_all_answers(database, run)
    earlier = {(key.id, key.question_hash): key.position for key in case_keys(database, before)}
    pairs = {
        key.position: partner
        for key in case_keys(database, after)
        if (partner := earlier.get((key.id, key.question_hash))) is not None
    }
    if 2 * len(pairs) < min(before.cases, after.cases):
        raise InputError(
            f"Runs {before.id} and {after.id} share only {count(len(pairs), 'case')}, which is "
            "under half. A case pairs when its id, input and expected answer are the same. "
            "Run both on the same dataset."
        )
    spec = BenchmarkSpec(
        name=after.benchmark,
        concurrency=after.concurrency,
        **{n: getattr(after.config, n) for n in ("judge", "max_attempts", "max_error_rate")},
    )
    cases = map(
        _case_of,
        _first_repeats(database, before, list(pairs.values())),
        _first_repeats(database, after, list(pairs)),
    )
    options = {} if criteria is None else {"criteria": criteria.strip()}
    plan = plan_derived(PREFERENCE, (before.id, after.id), spec, overrides, options, cases)
    label = f"{after.id[:8]} against {before.id[:8]}"
    return described(plan, label, _notes(before, after, len(pairs), plan))


def _first_repeats(database: Database, run: Run, positions: list[int]) -> Iterator[CaseResult]:
    return (result for result in case_results(database, run, positions) if result.repeat == 0)


def _case_of(before: CaseResult, after: CaseResult) -> Case:
    """The judge is shown only what the two have in common, which can favour neither."""
    case = after.case
    is_same_input = before.case.input == case.input
    was, now = (each.output if is_same_input else _conversation(each) for each in (before, after))
    errors = {"before_error": before.error, "after_error": after.error}
    return Case(
        id=case.id,
        input=case.input if is_same_input else None,
        context=after.context if before.context == after.context else None,
        expected=case.expected,
        output=now,
        metadata=case.metadata | {BEFORE_OUTPUT: was} | {k: v for k, v in errors.items() if v},
    )


def _conversation(result: CaseResult) -> str | None:
    """A recorded conversation that went its own way is its answer, from the first message on."""
    if result.output is None:
        return None
    given = result.case.input or []
    turns = [{"role": "user", "content": given}] if isinstance(given, str) else given
    said = [f"{turn['role']}: {turn['content']}" for turn in turns]
    return "\n\n".join([*said, f"assistant: {result.output}"])


def _notes(before: Run, after: Run, shared: int, plan: Plan) -> Iterator[str]:
    for name, run in (("BEFORE", before), ("AFTER", after)):
        if run.cases > shared:
            yield f"Left out: {count(run.cases - shared, 'case')} that only {name} has."
        if run.limited_from is not None:
            yield f"{name} was limited to the first {run.cases:,} of {run.limited_from:,} cases."
    if max(before.config.repeats, after.config.repeats) > 1:
        yield "Only the first repeat of each case is compared."
    if lacking := sum(None in (c.output, c.metadata[BEFORE_OUTPUT]) for c in plan.cases):
        yield f"Counted as errors: {count(lacking, 'case')} with no answer in one of the runs."
