"""A gate's verdict, and the grounds for it."""

from evalq.reports.wording import SHORT_ID, run_label
from evalq.views.advice import next_command
from evalq.views.comparison import add_cases, add_differences, once_each
from evalq.views.labels import margin
from evalq.views.page import Page
from evalq_core.analysis.gate.group import GroupGate
from evalq_core.analysis.gate.result import GateResult

_STYLES = {"pass": "green", "fail": "red", "incomplete": "yellow"}
_CASES_SHOWN = 3


def gate_page(result: GateResult) -> Page:
    page = Page()
    against = f" against {run_label(result.baseline)}" if result.baseline else ""
    subject = f"{result.run.benchmark} {run_label(result.run)}{against}"
    page.text(f"{result.verdict.upper()}: {subject}", _STYLES[result.verdict])
    if isinstance(result, GroupGate) and len(result.verdicts) > 1:
        each = (f"{run_id[:SHORT_ID]} {verdict}" for run_id, verdict in result.verdicts.items())
        page.text(f"It is the worst of {len(result.verdicts)} runs: {', '.join(each)}.")
    if any(metric.size for metric in result.metrics.values()):
        page.gap()
        add_differences(page, result.metrics)
    page.gap()
    checks = [c for c in result.checks if c.verdict != "pass" or c.reason in result.reasons]
    checks.sort(key=lambda check: check.verdict != result.verdict)
    passed = [c for c in result.checks if c not in checks and c.limit is not None and not c.slice]
    margin_width = max((len(check.verdict) for check in result.checks), default=0) + 2
    for check in (*checks, *passed):
        page.text(check.reason, _STYLES[check.verdict], check.verdict.ljust(margin_width))
    for note in result.notes:
        page.text(note, "dim")
    if broken := once_each(result.broken):
        add_cases(page, "Cases that broke", broken[:_CASES_SHOWN])
    if others := [change.id for change in broken[_CASES_SHOWN:]]:
        page.excerpt(", ".join(others), "yellow", "Also: ", lines=3)
    if not result.run.trustworthy and (command := next_command(result.run)):
        page.verbatim(command, "cyan", margin("Next"))
    return page
