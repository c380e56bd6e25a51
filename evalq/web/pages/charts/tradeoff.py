"""Quality against cost and against latency, a point for each model and prompt version."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from evalq.web.pages.charts.axis import Axis
from evalq.web.pages.charts.trend import same_scale
from evalq_core.analysis.pareto import answer_cost
from evalq_core.record import RunRecord


@dataclass(frozen=True, slots=True)
class Contender:
    """One version in the chart: the `cost` of 1,000 answers and the p95 `latency`, if known."""

    number: int
    run: RunRecord
    quality: float
    cost: float | None
    latency: float | None


@dataclass(frozen=True, slots=True)
class Scatter:
    """A scatter plot. `front` holds the points that none beats on both axes, left to right."""

    across: Axis
    up: Axis
    points: list[tuple[Contender, float]]
    front: list[tuple[Contender, float]]

    def is_unbeaten(self, contender: Contender) -> bool:
        return any(contender is each for each, _ in self.front)


@dataclass(frozen=True, slots=True)
class Tradeoff:
    """The trade-off charts. `left_out` counts versions that ran on other cases or scoring."""

    metric: str
    contenders: list[Contender]
    cost: Scatter
    latency: Scatter
    left_out: int


def tradeoff_of(metric: str, runs: Sequence[RunRecord]) -> Tradeoff:
    """Quality against cost and latency, for each version's latest sound run among `runs`."""
    means = {
        run.id: mean
        for run in runs
        if run.trustworthy
        and metric in run.scores
        and (mean := run.scores[metric].mean) is not None
    }
    scored = [run for run in runs if run.id in means]
    latest: dict[tuple[str | None, str | None], RunRecord] = {}
    for run in scored:
        if same_scale(metric, run, scored[0]):
            latest.setdefault((run.model, run.prompt_version), run)
    contenders = [
        Contender(number, run, means[run.id], _cost(run), run.latency.p95 if run.latency else None)
        for number, run in enumerate(sorted(latest.values(), key=lambda run: -means[run.id]), 1)
    ]
    return Tradeoff(
        metric,
        contenders,
        cost=_scatter(contenders, lambda each: each.cost),
        latency=_scatter(contenders, lambda each: each.latency),
        left_out=len({(run.model, run.prompt_version) for run in scored}) - len(latest),
    )


def _cost(run: RunRecord) -> float | None:
    cost = answer_cost(run)
    return None if cost is None else 1000 * cost / (run.cases * run.repeats)


def _scatter(
    contenders: list[Contender], burden_of: Callable[[Contender], float | None]
) -> Scatter:
    points = [(each, burden) for each in contenders if (burden := burden_of(each)) is not None]

    def is_beaten(quality: float, burden: float) -> bool:
        return any(
            rival.quality >= quality
            and theirs <= burden
            and (rival.quality, theirs) != (quality, burden)
            for rival, theirs in points
        )

    front = [point for point in points if not is_beaten(point[0].quality, point[1])]
    qualities = [each.quality for each, _ in points]
    return Scatter(
        across=Axis.covering(0, max((burden for _, burden in points), default=1)),
        up=Axis.of_scores(qualities),
        points=points,
        front=sorted(front, key=lambda point: point[1]) if len(points) > 1 else [],
    )
