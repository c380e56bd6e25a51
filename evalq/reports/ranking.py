"""A ranking in words, for the terminal, the page and Markdown alike."""

from collections.abc import Callable
from typing import NamedTuple

from evalq.reports.inert_markdown import code, sentence
from evalq.reports.wording import SHORT_ID, interval, money, score, seconds
from evalq_core.analysis.ranking import RankedRun, Ranking

METHOD = (
    "The ranges of ranks hold all at once, 95 times in 100. Which runs may be the best is a "
    "narrower question with a sharper test, so a run whose range starts at 1 can be ruled out."
)


class Column(NamedTuple):
    title: str
    cell: Callable[[RankedRun], str]


def columns(ranking: Ranking) -> list[Column]:
    """The figures beside each run's mean. One that no run has is left out."""
    runs = ranking.ranking
    has_cost = any(run.latency or run.cost_per_1000_answers is not None for run in runs)
    offered = [
        (True, "rank", rank_range),
        (len({run.scored for run in runs}) > 1, "scored", lambda run: f"{run.scored:,}"),
        (any(run.errors for run in runs), "errors", lambda run: f"{run.errors:,}"),
        (has_cost, "per 1,000", lambda run: money(run.cost_per_1000_answers)),
        (any(run.latency for run in runs), "p95", _p95),
    ]
    return [Column(title, cell) for is_shown, title, cell in offered if is_shown]


def rank_range(run: RankedRun) -> str:
    highest, lowest = run.rank
    return str(highest) if highest == lowest else f"{highest}-{lowest}"


def title(ranking: Ranking) -> str:
    scored = {run.scored for run in ranking.ranking}
    on = f", on {min(scored):,} {'case' if scored == {1} else 'cases'}" if len(scored) == 1 else ""
    return f"{len(ranking.ranking)} runs by {ranking.metric}{on}"


def conclusions(ranking: Ranking, name: Callable[[str], str] = str) -> list[str]:
    """Which may be the best, and which of those is cheapest. `name` writes a run's label."""
    contenders, total = ranking.contenders, len(ranking.ranking)
    if not contenders:
        return ["No run can be called the best: each loses to another on the cases they share."]
    if len(contenders) == 1:
        return [f"{name(contenders[0].label)} is the best."]
    found = [
        f"Any of the {total} may be the best: these cases do not tell them apart."
        if len(contenders) == total
        else f"{len(contenders)} of {total} may be the best."
    ]
    if cheapest := ranking.cheapest_known:
        among = "of them" if ranking.cheapest else "of those whose cost is known"
        found.append(
            f"The cheapest {among} is {name(cheapest.label)}, "
            f"at {money(cheapest.cost_per_1000_answers)} for 1,000 answers."
        )
    return found


def ranking_markdown(ranking: Ranking) -> str:
    figures = columns(ranking)
    header = ["run", "id", "mean", "95% interval", *(c.title for c in figures), "may be best"]
    rows = [
        [
            # In a table, a pipe ends its cell even inside a code span.
            code(run.label, 200).replace("|", "¦"),
            code(run.id[:SHORT_ID]),
            score(run.mean),
            interval(run.ci95),
            *(column.cell(run) for column in figures),
            "yes" if run.may_be_best else "no",
        ]
        for run in ranking.ranking
    ]
    rule = ["---", "---", *["---:"] * (len(header) - 3), "---"]
    blocks = [
        f"## {', '.join(map(code, ranking.benchmarks))}: {sentence(title(ranking))}",
        *(f"**Cannot be trusted.** {sentence(problem)}" for problem in ranking.problems),
        " ".join(conclusions(ranking, code)),
        "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows)),
        *map(sentence, ranking.notes),
        METHOD,
    ]
    return "\n\n".join(blocks) + "\n"


def _p95(run: RankedRun) -> str:
    return seconds(run.latency.p95 if run.latency else None)
