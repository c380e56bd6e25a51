"""Quality against cost and against latency, a point for each version under test."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from evalq.web.pages.charts.axis import Axis
from evalq.web.pages.charts.trend import same_scale
from evalq.web.pages.versions import Version
from evalq_core.analysis.pareto import cost_per_1000_answers
from evalq_core.record import RunRecord

# In pixels, as the stylesheet has them: the plot at its narrowest, and the room for one disc.
_WIDTH, _HEIGHT, _DISC = 240, 192, 24


@dataclass(frozen=True, slots=True)
class Contender:
    """One version in the chart: the `cost` of 1,000 answers and the p95 `latency`, if known."""

    version: Version
    run: RunRecord
    quality: float
    cost: float | None
    latency: float | None


@dataclass(frozen=True, slots=True)
class Point:
    """A numbered disc. It is drawn `shift` pixels below its place, if another is there."""

    number: int
    contender: Contender
    burden: float
    is_unbeaten: bool
    shift: int


@dataclass(frozen=True, slots=True)
class Scatter:
    """A scatter plot. The unbeaten points come first, left to right."""

    across: Axis
    up: Axis
    points: list[Point]

    @property
    def front(self) -> list[Point]:
        return [point for point in self.points if point.is_unbeaten]

    def merit(self, contender: Contender, lowest: str, lower: str) -> str | None:
        """What an unbeaten contender can claim, in the words for this axis."""
        own = next((point for point in self.front if point.contender is contender), None)
        if own is None:
            return None
        return lowest if own.burden == self.front[0].burden else f"nothing {lower} scores as high"


@dataclass(frozen=True, slots=True)
class Tradeoff:
    """The trade-off charts. `left_out` has each other version's newest run, and the reason."""

    metric: str
    contenders: list[Contender]
    cost: Scatter
    latency: Scatter
    left_out: list[tuple[Version, RunRecord, str]]

    def merits(self, contender: Contender) -> list[str]:
        all_priced = len(self.cost.points) == len(self.contenders)
        cheapest = "cheapest" if all_priced else "cheapest of those whose cost is known"
        found = (
            self.cost.merit(contender, cheapest, "cheaper"),
            self.latency.merit(contender, "fastest", "faster"),
        )
        return [merit for merit in found if merit]


def tradeoff_of(
    metric: str,
    runs: Sequence[RunRecord],
    versions: Mapping[str, Version],
    answers: Callable[[str], int],
) -> Tradeoff:
    """Each version's newest sound run, among `runs` that come newest first.

    The newest sound run of the whole dataset decides which cases and scoring count. `answers`
    counts a run's answers, given its id.
    """
    sound = [run for run in runs if not _flaw(metric, run, run)]
    reference = min(sound, key=lambda run: run.limited_from is not None, default=None)
    by_version = defaultdict(list)
    for run in runs:
        by_version[versions[run.id]].append(run)
    contenders, left_out = [], []
    for version, own in by_version.items():
        flaws = [_flaw(metric, run, reference or run) for run in own]
        if all(flaws):
            left_out.append((version, own[0], flaws[0]))
        else:
            run = own[flaws.index("")]
            contenders.append(_contender(metric, version, run, answers(run.id)))
    contenders.sort(key=lambda each: (-each.quality, _known(each.cost), _known(each.latency)))
    return Tradeoff(
        metric,
        contenders,
        cost=_scatter(contenders, lambda each: each.cost),
        latency=_scatter(contenders, lambda each: each.latency),
        left_out=left_out,
    )


def _flaw(metric: str, run: RunRecord, reference: RunRecord) -> str:
    """Why the run cannot stand beside the reference, or else an empty text."""
    if run.problems:
        return run.problems[0]
    if run.stopped_early:
        return f"It stopped early, after {run.stopped_early.after:,} of {run.cases:,} cases."
    if metric not in run.scores or run.scores[metric].mean is None:
        return f"It has no score for {metric}."
    if same_scale(metric, run, reference):
        return ""
    if run.fingerprints["cases"] == reference.fingerprints["cases"]:
        return f"It scored {metric} in another way."
    if run.limited_from is None:
        return "It ran on other cases."
    return f"It ran on only the first {run.cases:,} of {run.limited_from:,} cases."


def _contender(metric: str, version: Version, run: RunRecord, answers: int) -> Contender:
    thousand = cost_per_1000_answers(run, answers)
    quality = run.scores[metric].mean or 0.0
    return Contender(version, run, quality, thousand, run.latency.p95 if run.latency else None)


def _known(burden: float | None) -> float:
    return math.inf if burden is None else burden


def _scatter(
    contenders: list[Contender], burden_of: Callable[[Contender], float | None]
) -> Scatter:
    burdens = {n: burden_of(each) for n, each in enumerate(contenders, 1)}
    places = {n: (x, contenders[n - 1].quality) for n, x in burdens.items() if x is not None}
    across = Axis.covering(0, max((x for x, _ in places.values()), default=1))
    up = Axis.of_scores(y for _, y in places.values())

    def is_beaten(x: float, y: float) -> bool:
        return any(rival[0] <= x and rival[1] >= y for rival in {*places.values()} - {(x, y)})

    taken: list[tuple[float, float]] = []
    points = []
    for number, (x, y) in sorted(places.items(), key=lambda at: (is_beaten(*at[1]), at[1][0])):
        left, top = across.share(x) * _WIDTH, (1 - up.share(y)) * _HEIGHT
        shift = _free_shift(left, top, taken)
        taken.append((left, top + shift))
        is_unbeaten = len(places) > 1 and not is_beaten(x, y)
        points.append(Point(number, contenders[number - 1], x, is_unbeaten, shift))
    return Scatter(across, up, points)


def _free_shift(left: float, top: float, taken: list[tuple[float, float]]) -> int:
    """The least shift that keeps a disc clear of the others, or none if the plot has no room.

    Downwards comes first, so that a beaten point does not seem the better.
    """
    near = [y for x, y in taken if abs(x - left) < _DISC]
    for shift in sorted(range(-_HEIGHT, _HEIGHT), key=lambda each: (each < 0, abs(each))):
        if 0 <= top + shift <= _HEIGHT and all(abs(top + shift - y) >= _DISC for y in near):
            return shift
    return 0
