"""What `compare` finds."""

from pydantic import Field

from evalq_core.record import Figures, RunRecord


class CaseChange(Figures):
    """One case in two runs. A score is None when it was skipped or failed; `note` says why.

    With repeats, a score is their mean, and the answer is that of the repeat that shows the move
    best: the worst on the lower side, the best on the higher.
    """

    id: str
    metric: str
    before: float | None
    after: float | None
    delta: float | None
    input: str | None = None
    expected: str | list[str] | None = None
    answer_before: str | None = None
    answer_after: str | None = None
    note: str | None = None


class Difference(Figures):
    """A run's mean minus the reference's, over the cases that both scored. None with no pairs.

    `p` is corrected for the tests made beside it. `ci95` is not. It agrees with `p_uncorrected`,
    except for a trivially small change and under a gate's `max_drop`.
    """

    pairs: int = 0
    before: float | None = None
    after: float | None = None
    delta: float | None = None
    ci95: tuple[float, float] | None = None
    p: float | None = None
    p_uncorrected: float | None = None
    significant: bool = False
    detectable_drop: float | None = None
    cases_fell: int = 0
    cases_rose: int = 0


class MetricComparison(Difference):
    """One metric in two runs. `unpaired` counts the shared cases that only one scored.

    `slices` goes by column, then value. `reason` says why there is no `delta`.
    """

    comparable: bool = True
    reason: str | None = None
    unpaired: int = 0
    fell: list[CaseChange] = Field(default_factory=list)
    rose: list[CaseChange] = Field(default_factory=list)
    slices: dict[str, dict[str, Difference]] = Field(default_factory=dict)


class CaseCounts(Figures):
    """How two runs' cases overlap.

    `changed` ones kept their id but not their input or expected answer, and are left out.
    """

    shared: int
    changed: int
    added: int
    removed: int


class RunComparison(Figures):
    """One run against the reference. `reasons` say why it is not `comparable`.

    `latency_delta` is of the p95 in seconds, and `cost_delta` of the answers' cost in US dollars.
    """

    run: str
    comparable: bool
    reasons: list[str]
    notes: list[str]
    cases: CaseCounts
    metrics: dict[str, MetricComparison]
    latency_delta: float | None = None
    cost_delta: float | None = None


class Comparison(Figures):
    """Runs compared with a reference, the first of `runs`. Each other one is in `comparisons`.

    `pareto` holds the ids of the runs that no other beats on quality, latency and cost together.
    `reasons` gathers those of `comparisons`.
    """

    reference: str
    comparable: bool
    reasons: list[str]
    runs: list[RunRecord]
    comparisons: list[RunComparison]
    pareto: list[str]
