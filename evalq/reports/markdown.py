"""The gate as Markdown, for a pull request's comment or a job's summary."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO

from evalq.reports import wording
from evalq.reports.findings import erred_cases, movement, texts_of
from evalq.reports.inert_markdown import code, sentence
from evalq_core.analysis.comparison_result import CaseChange
from evalq_core.analysis.gate.group import noting_ungated
from evalq_core.analysis.gate.result import GateResult, MetricVerdict
from evalq_core.analysis.gate.verdict import gate_run
from evalq_core.record import RunRecord
from evalq_core.store.database import Database
from evalq_core.store.schema.tables import Run
from evalq_core.wording import count

# GitHub refuses a comment of more than 65,536 characters.
MAX_BYTES = 60_000
CASES_SHOWN = 10
_ERRORS_SHOWN = 3
_SENTENCES_SHOWN = 15
_TEXT_LIMIT = 240
_VERDICTS = {"pass": "✅ pass", "fail": "❌ fail", "incomplete": "⚠️ incomplete"}


def write_markdown(database: Database, run: Run, out: BinaryIO, baseline: Run | None) -> None:
    result = noting_ungated(database, gate_run(database, run, baseline))
    erred = list(erred_cases(database, run, result.run, _ERRORS_SHOWN))
    cut = f"\n\nThis report was cut short. `evalq gate {run.id}` gives the rest.\n".encode()
    room = MAX_BYTES - len(cut)
    for line in _lines(result, erred):
        data = f"{line}\n".encode()
        room -= len(data)
        if room < 0:
            out.write(cut)
            return
        out.write(data)


def _lines(result: GateResult, erred: list[CaseChange]) -> Iterator[str]:
    record = result.run
    yield f"## {code(record.benchmark)}: {_verdict(result.verdict, result.metrics.values())}\n"
    yield from _bullets(result.reasons)
    yield from _table(result)
    yield f"- Run {_described(record)}"
    if result.baseline:
        yield f"- Baseline {_described(result.baseline)}"
    yield ""
    if result.broken:
        yield "### Cases that broke\n"
        yield from _cases(result.broken[:CASES_SHOWN])
        if len(result.broken) > CASES_SHOWN:
            yield f"More broke: `evalq gate {record.id} --json` lists them.\n"
    shown = {(change.metric, change.id) for change in result.broken[:CASES_SHOWN]}
    if erred := [change for change in erred if (change.metric, change.id) not in shown]:
        yield "### The first errors\n"
        yield from _cases(erred[:CASES_SHOWN])
    others = [c for c in result.checks if c.reason not in result.reasons]
    if others:
        yield "### Other checks\n"
        others.sort(key=lambda check: check.verdict == "pass")
        yield from _bullets([f"{check.verdict.capitalize()}: {check.reason}" for check in others])
    if notes := list(dict.fromkeys([*result.notes, *record.notes])):
        yield "### Notes\n"
        yield from _bullets(notes)


def _verdict(verdict: str, metrics: Iterable[MetricVerdict]) -> str:
    """A pass gets no tick over a fall that may be real."""
    if verdict == "pass" and any(m.finding == "unclear" and (m.delta or 0) < 0 for m in metrics):
        return "pass, with an unclear fall"
    return _VERDICTS[verdict]


def _bullets(sentences: list[str]) -> Iterator[str]:
    for text in sentences[:_SENTENCES_SHOWN]:
        yield f"- {sentence(text)}"
    if len(sentences) > _SENTENCES_SHOWN:
        yield f"- And {len(sentences) - _SENTENCES_SHOWN:,} more."
    yield ""


def _table(result: GateResult) -> Iterator[str]:
    """Holds no text but the metrics' names, which have nothing to escape."""
    headings = ["Metric", "Mean [95%]", "Scored", "Skipped", "Errors"]
    if result.baseline:
        headings += [
            "Cases" if any(m.cases_after for m in result.metrics.values()) else "Pairs",
            "Change [95%]",
            "p",
            "Finding",
        ]
    yield _row([*headings, "Verdict"])
    yield _row([":--", *["--:"] * (len(headings) - 1), ":--"])
    for name, summary in result.run.scores.items():
        found = result.metrics[name]
        mean = wording.score(summary.mean)
        cells = [f"`{name}`", f"{mean} {wording.interval(summary.ci95)}" if summary.ci95 else mean]
        cells += [f"{number:,}" for number in (summary.scored, summary.skipped, summary.errors)]
        if result.baseline:
            change = wording.delta(found.delta)
            if found.ci95:
                change += f" {wording.interval(found.ci95, signed=True)}"
            cells += [found.counted, change, wording.p_value(found.p)]
            cells.append(found.finding if found.size else wording.MISSING)
        yield _row([*cells, _verdict(found.verdict, [found])])
    yield ""


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _described(record: RunRecord) -> str:
    facts = [count(record.cases, "case")]
    if record.commit:
        facts.append(f"commit {code(record.commit[:12])}")
    if record.environment:
        facts.append(f"in {code(record.environment)}")
    if record.latency:
        facts.append(f"p95 latency {wording.seconds(record.latency.p95)}")
        if first := record.latency.first_token:
            facts.append(f"p95 first token {wording.seconds(first.p95)}")
    facts.append(f"cost {code(wording.money(record.cost.total))}")
    facts += wording.unmetered(record.cost)
    return f"{code(wording.run_label(record), 140)}: {', '.join(facts)}"


def _cases(changes: list[CaseChange]) -> Iterator[str]:
    for change in changes:
        yield f"- Case {code(change.id, 200)}: `{change.metric}` {movement(change)}"
        for label, text in texts_of(change).items():
            yield f"  - {label}: {code(text, _TEXT_LIMIT)}"
    yield ""
