"""Many runs in one table, best first."""

from evalq.reports.ranking import columns, conclusions, title
from evalq.reports.wording import SHORT_ID, interval, score
from evalq.views.labels import margin
from evalq.views.page import Page
from evalq.views.table import Row
from evalq.views.text import StyledText
from evalq_core.analysis.ranking import Ranking


def ranking_page(ranking: Ranking) -> Page:
    page = Page()
    page.text(f"{', '.join(ranking.benchmarks)}: {title(ranking)}", "bold")
    page.gap()
    figures = columns(ranking)
    rows: list[Row] = [
        [
            StyledText("*" if run.may_be_best else "", "green"),
            run.id[:SHORT_ID],
            run.label,
            StyledText(score(run.mean), "bold"),
            interval(run.ci95),
            *(column.cell(run) for column in figures),
        ]
        for run in ranking.ranking
    ]
    header = ["", "run", "label", "mean", "95% interval", *(column.title for column in figures)]
    page.table(rows, "<<=><" + ">" * len(figures), header)
    page.text("* may be the best", "dim")
    page.gap()
    page.text(" ".join(conclusions(ranking)), label=margin("Best"))
    if others := [name for name in ranking.metrics if name != ranking.metric]:
        page.text(f"`evalq rank` with --metric ranks by {', '.join(others)}.", label=margin("More"))
    for note in ranking.notes:
        page.text(note, "yellow", margin("Note"))
    for problem in ranking.problems:
        page.text(problem, "red", margin("Unsound"))
    return page
