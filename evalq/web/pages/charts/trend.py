"""One metric over a benchmark's runs, a column for each run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from evalq.web.pages.charts.axis import Axis, percent
from evalq.web.pages.versions import Version
from evalq_core.record import RunRecord


@dataclass(frozen=True, slots=True)
class TrendPoint:
    run: RunRecord
    line: Version
    x: str
    mean: float
    ci95: tuple[float, float] | None
    style: int
    is_baseline: bool


@dataclass(frozen=True, slots=True)
class Trend:
    """A trend chart. `joins` link a line's consecutive runs on the same cases and scoring.

    `levels` are the means of the baselines that a line's newest run can be compared with.
    """

    metric: str
    axis: Axis
    points: list[TrendPoint]
    joins: list[tuple[TrendPoint, TrendPoint]]
    levels: list[float]


def line_styles(runs: Sequence[RunRecord], lines: Mapping[str, Version]) -> dict[Version, int]:
    drawn = dict.fromkeys(lines[run.id] for run in runs)
    return {line: index for index, line in enumerate(drawn)}


def trend_of(
    metric: str,
    runs: Sequence[RunRecord],
    lines: Mapping[str, Version],
    baselines: Sequence[RunRecord] = (),
) -> Trend:
    """The trend of `runs`, which come oldest first. `lines` has each one's line, by its id."""
    styles = line_styles(runs, lines)
    pinned = {run.id for run in baselines}
    points, joins = [], []
    latest: dict[Version, TrendPoint] = {}
    for index, run in enumerate(runs):
        summary = run.scores.get(metric)
        if summary is None or summary.mean is None:
            continue
        x = percent((index + 0.5) / len(runs))
        line = lines[run.id]
        point = TrendPoint(run, line, x, summary.mean, summary.ci95, styles[line], run.id in pinned)
        points.append(point)
        if run.trustworthy and not (run.limited_from and line in latest):
            earlier = latest.get(line)
            if earlier and same_scale(metric, earlier.run, run):
                joins.append((earlier, point))
            latest[line] = point
    levels = [
        mean
        for run in baselines
        if metric in run.scores and any(same_scale(metric, run, end.run) for end in latest.values())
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
