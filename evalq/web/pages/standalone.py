"""A run as one HTML file that needs no server, no script and no network."""

import base64
import hashlib
from dataclasses import replace
from typing import Any, BinaryIO

from markupsafe import Markup

from evalq.web.pages.rendering import STATIC, render
from evalq.web.pages.views.case import case_view
from evalq.web.pages.views.case_list import CaseLists, CaseRow
from evalq.web.pages.views.comparison import comparison_view
from evalq.web.pages.views.run import run_view
from evalq_core.analysis.gate.result import GateResult
from evalq_core.analysis.gate.verdict import gate_run
from evalq_core.store.database import Database
from evalq_core.store.queries.browsing import CaseQuery
from evalq_core.store.schema.tables import Run
from evalq_core.store.transcripts import with_transcript

MOST_CASES = 200
# Cases with no score come last, so these are added for a large run's errors to be seen.
MOST_FAILED_CASES = 20
MOST_CASE_BYTES = 2_000_000


def render_standalone(template: str, **context: Any) -> str:
    stylesheet = (STATIC / "evalq.css").read_text(encoding="utf-8")
    style_hash = base64.b64encode(hashlib.sha256(stylesheet.encode()).digest()).decode()
    return render(
        template, standalone=True, stylesheet=Markup(stylesheet), style_hash=style_hash, **context
    )


def write_html(
    database: Database,
    run: Run,
    out: BinaryIO,
    baseline: Run | None = None,
    gate: GateResult | None = None,
) -> None:
    """Writes the report. `gate` is the run's verdict, where that has been worked out already."""
    gate = gate or gate_run(database, run, baseline)
    compared = None
    if baseline is not None and baseline.id != run.id:
        compared = comparison_view(database, baseline, run)
    cases, too_large = _cases(database, run)
    page = render_standalone(
        "standalone.html",
        view=run_view(database, run),
        gate=gate,
        compared=compared,
        cases=cases,
        too_large=too_large,
    )
    out.write(page.encode())


def _cases(database: Database, run: Run) -> tuple[list[Markup], int]:
    """The cases of a report, and the number that were chosen and had no room."""
    lists = CaseLists(database)
    worst, _ = lists.page(run, CaseQuery(), 1, MOST_CASES)
    failed, _ = lists.page(run, CaseQuery(status="error"), 1, MOST_FAILED_CASES)
    rendered: dict[int, Markup] = {}
    room = MOST_CASE_BYTES
    for position, row in (_by_position([*failed, *worst]) | _by_position(failed)).items():
        shown = row.shown
        if shown.answer:
            answer = with_transcript(database, run, position, shown.repeat, shown.answer)
            shown = replace(shown, answer=answer)
        view = case_view(shown, run.config)
        html = render(
            "standalone_case.html", standalone=True, row=row, view=view, repeats=run.config.repeats
        )
        if (size := len(html.encode())) <= room:
            rendered[position] = Markup(html)
            room -= size
    chosen = _by_position([*worst, *failed])
    return [rendered[at] for at in chosen if at in rendered], len(chosen) - len(rendered)


def _by_position(rows: list[CaseRow]) -> dict[int, CaseRow]:
    return {row.shown.position: row for row in rows}
