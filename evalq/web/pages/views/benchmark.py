"""A benchmark's history."""

from dataclasses import dataclass

from evalq.web.pages.charts.tradeoff import Tradeoff, tradeoff_of
from evalq.web.pages.charts.trend import Trend, model_styles, same_scale, trend_of
from evalq.web.pages.views.paging import Paging
from evalq_core.analysis.records import records_of
from evalq_core.errors import NotFound
from evalq_core.record import RunRecord
from evalq_core.store.baselines import pinned_baselines
from evalq_core.store.database import Database
from evalq_core.store.queries.overview import KnownBenchmark, known_benchmarks
from evalq_core.store.runs import Run, get_run, list_runs

RUNS_A_PAGE = 30
_RUNS_A_SPARKLINE = 20


@dataclass(frozen=True, slots=True)
class BenchmarkCard:
    """A benchmark on the home page. `trends` follow the model of the newest complete run."""

    benchmark: KnownBenchmark
    finished: RunRecord | None
    trends: list[Trend]


@dataclass(frozen=True, slots=True)
class BenchmarkView:
    """A benchmark's page. Its charts show the complete runs in `charted`, oldest first."""

    benchmark: KnownBenchmark
    stored: list[Run]
    runs: list[RunRecord]
    paging: Paging
    baselines: dict[str, RunRecord]
    metrics: list[str]
    charted: list[RunRecord]
    styles: dict[str | None, int]
    trends: list[Trend]
    tradeoff: Tradeoff | None

    def is_pinned(self, run: RunRecord) -> bool:
        return any(run.id == baseline.id for baseline in self.baselines.values())


def benchmark_card(database: Database, benchmark: KnownBenchmark) -> BenchmarkCard:
    recent = records_of(
        database,
        list_runs(database, benchmark=benchmark.name, status="complete", limit=_RUNS_A_SPARKLINE),
    )
    if not recent:
        return BenchmarkCard(benchmark, None, [])
    finished = recent[0]
    own = [run for run in reversed(recent) if run.model == finished.model]
    trends = [
        trend_of(
            name, [run for run in own if name in run.scores and same_scale(name, run, finished)]
        )
        for name in finished.scores
    ]
    return BenchmarkCard(benchmark, finished, trends)


def benchmark_view(database: Database, name: str, metric: str, page: int) -> BenchmarkView:
    """What a benchmark's page shows. `metric` stands for quality, and defaults to the first."""
    benchmark = next((each for each in known_benchmarks(database) if each.name == name), None)
    if benchmark is None:
        raise NotFound(f"There is no benchmark {name!r}.")
    paging = Paging.nearest(page, RUNS_A_PAGE, benchmark.runs)
    stored = list_runs(database, benchmark=name, limit=paging.size, offset=paging.offset)
    runs = records_of(database, stored)
    pinned = pinned_baselines(database, name)
    baselines = records_of(database, [get_run(database, run_id) for run_id in pinned.values()])
    complete = [run for run in runs if run.status == "complete"]
    metrics = list(dict.fromkeys(metric for run in complete for metric in run.scores))
    charted = complete[::-1]
    return BenchmarkView(
        benchmark,
        stored,
        runs,
        paging,
        baselines=dict(zip(pinned, baselines, strict=True)),
        metrics=metrics,
        charted=charted,
        styles=model_styles(charted),
        trends=[trend_of(each, charted, baselines) for each in metrics],
        tradeoff=tradeoff_of(metric if metric in metrics else metrics[0], complete)
        if metrics
        else None,
    )
