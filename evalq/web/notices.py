"""The messages for the verdict webhook: Standard Webhooks events, with a `text` for Slack."""

import html
from datetime import UTC, datetime
from typing import Any

from evalq.reports.reasons import count_reasons
from evalq.reports.wording import excerpt
from evalq_core.analysis.gate.result import GateResult
from evalq_core.analysis.records import stop_notes
from evalq_core.analysis.unpaired import CAVEAT
from evalq_core.jsontext import to_json
from evalq_core.store.schema.tables import Run

_REASONS_SHOWN = 5
_CASES_SHOWN = 10
_LINE_LENGTH = 500


def verdict_notice(run: Run, gate: GateResult, public_url: str | None) -> str:
    broken = list(dict.fromkeys(case.id for case in gate.broken))
    lines = [f"{gate.verdict.upper()}: {_title(run)}", *gate.reasons[:_REASONS_SHOWN]]
    if len(gate.reasons) > _REASONS_SHOWN:
        lines.append(f"And {len(gate.reasons) - _REASONS_SHOWN} more.")
    lines += stop_notes(run, "The run") + [CAVEAT] * (CAVEAT in gate.notes)
    commonest_error = None
    for (source, reason), times in count_reasons(gate.run, errors=True).most_common(1):
        commonest_error = excerpt(f"{times:,} x {source}: {reason}", _LINE_LENGTH)
        if gate.verdict != "pass":
            lines.append(f"Commonest error: {commonest_error}")
    if broken:
        more = ", and more" if len(broken) > _CASES_SHOWN else ""
        lines.append(f"Cases: {', '.join(broken[:_CASES_SHOWN])}{more}")
    data = {
        "verdict": gate.verdict,
        "baseline": gate.baseline.id if gate.baseline else None,
        "reasons": gate.reasons,
        "metrics": {name: metric.to_dict() for name, metric in gate.metrics.items()},
        "broken": broken,
        "commonest_error": commonest_error,
    }
    return _about_run("run.verdict", run, lines, data, public_url)


def pause_notice(run: Run, public_url: str | None) -> str:
    reason = run.reason or "It was paused."
    lines = [f"PAUSED: {_title(run)}", reason]
    data = {"verdict": "incomplete", "reasons": [reason]}
    return _about_run("run.paused", run, lines, data, public_url)


def refusal_notice(
    benchmark: str, problem: str, commit: str | None = None, environment: str | None = None
) -> str:
    lines = [f"NOT STARTED: {_subject(benchmark, commit, environment)}", problem]
    data = {"benchmark": benchmark, "commit": commit, "environment": environment}
    return _notice("run.refused", lines, data | {"verdict": "incomplete", "reasons": [problem]})


def _about_run(
    kind: str, run: Run, lines: list[str], data: dict[str, Any], public_url: str | None
) -> str:
    url = f"{public_url.rstrip('/')}/runs/{run.id}" if public_url else None
    labels = {name: getattr(run, name) for name in ("benchmark", "commit", "environment", "model")}
    return _notice(
        kind, [*lines, url] if url else lines, {"run": run.id, **labels, "url": url, **data}
    )


def _notice(kind: str, lines: list[str], data: dict[str, Any]) -> str:
    # Slack reads <...> as a link or a mention, and these three entities as plain characters.
    text = "\n".join(html.escape(excerpt(line, _LINE_LENGTH), quote=False) for line in lines)
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return to_json({"type": kind, "timestamp": now, "text": text, "mrkdwn": False, "data": data})


def _title(run: Run) -> str:
    return f"{_subject(run.benchmark, run.commit, run.environment)} (run {run.id})"


def _subject(benchmark: str, commit: str | None, environment: str | None) -> str:
    at = f" at {commit}" if commit else ""
    where = f" in {environment}" if environment else ""
    return benchmark + at + where
