"""A ranking, with its wording and the axis of its plot."""

from dataclasses import dataclass

from evalq.reports.ranking import METHOD, Column, columns, conclusions, title
from evalq.web.pages.charts.axis import Axis
from evalq_core.analysis.ranking import Ranking


@dataclass(frozen=True, slots=True)
class RankingView:
    ranking: Ranking
    title: str
    conclusions: list[str]
    columns: list[Column]
    axis: Axis
    method: str = METHOD


def ranking_view(ranking: Ranking) -> RankingView:
    axis = Axis.of_scores(end for run in ranking.ranking for end in run.ci95)
    return RankingView(ranking, title(ranking), conclusions(ranking), columns(ranking), axis)
