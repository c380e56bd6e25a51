"""Runs a benchmark for the pytest plugin. The results are plain data, which xdist can send."""

import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Literal, TypedDict

from evalq.api.benchmark import Benchmark
from evalq.api.runs import import_archive
from evalq.reports import wording
from evalq.reports.findings import movement, texts_of
from evalq_core.analysis.gate.result import Check, GateResult
from evalq_core.errors import EvalqError
from evalq_core.providers.scrub import scrub, secrets_in_environment
from evalq_core.record import RunRecord

_CASES_SHOWN = 5
_TEXT_LIMIT = 300


class GateTest(TypedDict):
    name: str
    outcome: Literal["passed", "failed", "skipped"]
    text: str


class GateTests(TypedDict):
    tests: list[GateTest]
    summary: str
    error: str | None


def run_as_tests(
    file: str, baseline: str | None, save_to: str | None, max_cost: float | None
) -> GateTests:
    try:
        benchmark = Benchmark.from_file(file)
        against = None if baseline is None else import_archive(baseline)
        # A run stops early on the pinned baseline alone, and cannot then become one.
        until_decided = False if baseline or save_to else None
        with warnings.catch_warnings():
            # The gate says so too, and a project may turn warnings into errors.
            warnings.filterwarnings("ignore", r"Run \w+ cannot be trusted")
            records = benchmark.run_all(max_cost=max_cost, until_decided=until_decided)
        gates = [benchmark.gate(record, against) for record in records]
        summary = [line for gate in gates for line in _summary(gate)]
        if save_to is not None:
            summary.append(_save(benchmark, records[-1], save_to))
    except EvalqError as error:
        return {"tests": [], "summary": "", "error": scrub(str(error), secrets_in_environment())}
    return {"tests": list(_tests(gates)), "summary": "\n".join(summary), "error": None}


def _save(benchmark: Benchmark, record: RunRecord, path: str) -> str:
    if not record.trustworthy:
        return f"{path} was not written, since run {record.id} cannot be trusted."
    benchmark.export(path, record, format="archive")
    return f"Saved run {record.id} to {path}."


def _summary(gate: GateResult) -> Iterator[str]:
    run = gate.run
    against = f" against {wording.run_label(gate.baseline)}" if gate.baseline else ""
    cost = "; ".join([wording.money(run.cost.total), *wording.unmetered(run.cost)])
    yield wording.printable(f"{gate.verdict.upper()}: {wording.run_label(run)}{against}")
    # Each run of the group is gated here, whatever the gate of one says of the others.
    notes = [note for note in gate.notes if "--group" not in note]
    yield from map(wording.printable, dict.fromkeys([*notes, *run.notes]))
    yield f"Cost: {cost}. For the scores: evalq show {run.id}"


def _tests(gates: list[GateResult]) -> Iterator[GateTest]:
    """A test fails only if its check decided the verdict, as in the JUnit report."""
    seen: Counter[str] = Counter()
    for gate in gates:
        label = " ".join(filter(None, (gate.run.model, gate.run.prompt_version)))
        for check in gate.checks:
            name = wording.printable(f"{label}: {check.name}" if len(gates) > 1 else check.name)
            seen[name] += 1
            name += f" ({seen[name]})" if seen[name] > 1 else ""
            if check.verdict == "pass":
                yield {"name": name, "outcome": "passed", "text": check.reason}
            elif check.verdict == gate.verdict:
                text = wording.printable("\n".join(_failure(gate, check)))
                yield {"name": name, "outcome": "failed", "text": text}
            else:
                yield {"name": name, "outcome": "skipped", "text": check.reason}


def _failure(gate: GateResult, check: Check) -> Iterator[str]:
    yield check.reason if check.verdict == "fail" else f"Incomplete: {check.reason}"
    own = [c for c in gate.broken if c.id in check.cases and check.metric in (None, c.metric)]
    shown = own[:_CASES_SHOWN]
    for change in shown:
        yield f"\n{change.id}: {change.metric} {movement(change)}"
        for label, text in texts_of(change).items():
            yield f"  {label}: {wording.excerpt(text, _TEXT_LIMIT)}"
    if others := [name for name in check.cases if all(name != change.id for change in shown)]:
        yield f"\n{'Also' if shown else 'Cases'}: {', '.join(others)}"
    if check.cases:
        yield f"\nTo read a whole case: evalq show {gate.run.id} --case ID"
