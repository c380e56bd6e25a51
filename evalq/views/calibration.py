"""How well a metric agrees with labels: in full for one judge, side by side for several."""

from collections.abc import Sequence

from evalq.reports.wording import MISSING, delta, interval, money, score
from evalq.views.labels import margin
from evalq.views.page import Page
from evalq_core.analysis.calibration.result import Calibration
from evalq_core.wording import count

_FIGURES = {
    "spearman": "Spearman",
    "auroc": "AUROC",
    "balanced_accuracy": "balanced accuracy",
    "kappa": "kappa",
}
_DIRECTIONS = {
    "harsh": "harsher than people",
    "lenient": "more lenient than people",
    None: "none is clear",
}
_DISAGREEMENTS_SHOWN = 3


def calibrations_page(calibrations: Sequence[Calibration]) -> Page:
    page = Page()
    for at, calibration in enumerate(calibrations):
        if at:
            page.gap()
        _add_figures(page, calibration)
    if len(calibrations) == 1:
        _add_disagreements(page, calibrations[0])
        return page
    names = [name for name in _FIGURES if any(getattr(c, name) is not None for c in calibrations)]
    rows = [
        [
            calibration.judge or MISSING,
            *(_figure(getattr(calibration, name)) for name in names),
            f"{calibration.errors:,}",
            money(calibration.cost),
        ]
        for calibration in calibrations
    ]
    page.heading("Side by side")
    header = ["judge", *(_FIGURES[name] for name in names), "errors", "cost"]
    page.table(rows, "=" + ">" * (len(header) - 1), header)
    return page


def _add_figures(page: Page, found: Calibration) -> None:
    by = f" by {found.judge}" if found.judge else ""
    page.text(f"{found.metric}{by}, against {count(found.cases, 'label')}", "bold")
    page.text(
        f"Run {found.run}, {found.scored:,} scored, {found.skipped:,} skipped, "
        f"{count(found.errors, 'error')}, {found.unlabelled:,} unlabelled",
        "dim",
    )
    rows = [
        [title, _figure(value), _interval(found.ci95.get(name))]
        for name, title in _FIGURES.items()
        if (value := getattr(found, name)) is not None
    ]
    page.gap()
    if rows:
        page.table(rows, "<><", ["agreement", "value", "95% interval"])
        page.gap()
    if counts := found.confusion:
        table = [
            ["labelled good", f"{counts.true_positives:,}", f"{counts.false_negatives:,}"],
            ["labelled bad", f"{counts.false_positives:,}", f"{counts.true_negatives:,}"],
        ]
        page.table(table, "<>>", ["answers", "passed", "failed"])
        page.gap()
    if bias := found.bias:
        figures = f"score less label is {delta(bias.mean)} {interval(bias.ci95, signed=True)}"
        page.text(f"{_DIRECTIONS[bias.direction]}: {figures}", label=margin("Bias"))
    if corrected := found.corrected:
        page.text(
            f"{score(corrected.mean)} {interval(corrected.ci95)}, "
            f"corrected by {corrected.labels:,} random labels",
            label=margin("Mean"),
        )
    if found.threshold is not None:
        page.text(f"{score(found.threshold)} or above agrees best", label=margin("Pass at"))
    page.text(money(found.cost), label=margin("Cost"))
    for note in found.notes:
        page.text(note, "yellow", margin("Note"))
    for problem in found.problems:
        page.text(problem, "red", margin("Unsound"))


def _add_disagreements(page: Page, found: Calibration) -> None:
    if found.disagreements:
        page.heading("Worst disagreements")
    for case in found.disagreements[:_DISAGREEMENTS_SHOWN]:
        page.text(f"{case.id}: labelled {case.label}, scored {score(case.score)}", "yellow")
        expected = " | ".join(case.expected) if isinstance(case.expected, list) else case.expected
        texts = {"input": case.input, "expected": expected, "answer": case.output}
        for name, text in texts.items():
            if text:
                page.excerpt(text, label=f"  {name:<10}", lines=2)


def _figure(value: float | None) -> str:
    return MISSING if value is None else f"{value:.3f}"


def _interval(bounds: tuple[float, float] | None) -> str:
    return MISSING if bounds is None else f"[{_figure(bounds[0])}, {_figure(bounds[1])}]"
