"""One metric over a benchmark's runs, a column for each run."""

from collections.abc import Sequence
from dataclasses import dataclass

from evalq.web.pages.charts.axis import Axis, percent
from evalq_core.record import RunRecord

# As many as the stylesheet has colours and shapes for. Further models share the last.
STYLES = 5


@dataclass(frozen=True, slots=True)
class TrendPoint:
    run: RunRecord
    x: str
    mean: float
    ci95: tuple[float, float] | None
    style: int
    is_baseline: bool


@dataclass(frozen=True, slots=True)
class Trend:
    """A trend chart. `joins` link a model's consecutive runs on the same cases and scoring.

    `levels` are the means of the baselines that the newest run can be compared with.
    """

    metric: str
    axis: Axis
    points: list[TrendPoint]
    joins: list[tuple[TrendPoint, TrendPoint]]
    levels: list[float]


def model_styles(runs: Sequence[RunRecord]) -> dict[str | None, int]:
    models = dict.fromkeys(run.model for run in runs)
    return {model: min(index, STYLES - 1) for index, model in enumerate(models)}


def trend_of(metric: str, runs: Sequence[RunRecord], baselines: Sequence[RunRecord] = ()) -> Trend:
    """The trend of complete `runs`, which come oldest first."""
    styles = model_styles(runs)
    pinned = {run.id for run in baselines}
    points, joins = [], []
    latest: dict[str | None, TrendPoint] = {}
    for index, run in enumerate(runs):
        summary = run.scores.get(metric)
        if summary is None or summary.mean is None:
            continue
        x = percent((index + 0.5) / len(runs))
        point = TrendPoint(run, x, summary.mean, summary.ci95, styles[run.model], run.id in pinned)
        points.append(point)
        if run.trustworthy:
            earlier = latest.get(run.model)
            if earlier and same_scale(metric, earlier.run, run):
                joins.append((earlier, point))
            latest[run.model] = point
    levels = [
        mean
        for run in baselines
        if points and metric in run.scores and same_scale(metric, run, points[-1].run)
        if (mean := run.scores[metric].mean) is not None
    ]
    extent = [bound for point in points for bound in (point.mean, *(point.ci95 or ()))]
    return Trend(metric, Axis.of_scores([*extent, *levels]), points, joins, levels)


def same_scale(metric: str, one: RunRecord, other: RunRecord) -> bool:
    """Whether the two scored the same cases for this metric, and in the same way."""
    return (
        one.fingerprints["cases"] == other.fingerprints["cases"]
        and one.scorers[metric]["fingerprint"] == other.scorers[metric]["fingerprint"]
    )
