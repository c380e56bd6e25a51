"""One answer, with what each metric found in it."""

from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from evalq.web.pages.marking import Stretch, mark_quotes
from evalq_core.store.queries.results import CaseResult, MetricResult

Shape = TypeVar("Shape")


class _Finding(BaseModel):
    """A judged claim. Its texts are typed Any, as pydantic refuses a lone surrogate."""

    model_config = ConfigDict(extra="forbid")
    votes: list[str] = []


class ClaimView(_Finding):
    text: Any
    verdict: Literal["supported", "unsupported", "contradicted"]
    evidence: Any = None
    more_evidence: list[Any] = []
    quote_dropped: bool = False
    probability: float | None = None

    @property
    def quotes(self) -> list[str]:
        return [str(quote) for quote in (self.evidence, *self.more_evidence) if quote]


class PassageVerdict(_Finding):
    verdict: str
    reason: Any


_CLAIMS = TypeAdapter(list[ClaimView])
_PASSAGES = TypeAdapter(list[PassageVerdict])


@dataclass(frozen=True, slots=True)
class ScoreView:
    """One score on a case's page. `rest` holds the details that have no layout of their own."""

    metric: str
    result: MetricResult
    claims: dict[int, ClaimView]
    criteria: list[tuple[str, Any, Any]]
    passages: list[PassageVerdict]
    rest: dict[str, Any]


@dataclass(frozen=True, slots=True)
class CaseView:
    """A case's page. Claims are numbered across metrics; `located` ones have marked evidence."""

    result: CaseResult
    scores: list[ScoreView]
    claims: dict[int, ClaimView]
    context: list[list[Stretch]]
    located: set[int]

    def gravest(self, numbers: tuple[int, ...]) -> str:
        """The verdict that colours words which several claims quote."""
        verdicts = (self.claims[number].verdict for number in numbers)
        return min(verdicts, key=("contradicted", "unsupported", "supported").index)


def case_view(result: CaseResult) -> CaseView:
    scores = []
    claims: dict[int, ClaimView] = {}
    for metric, score in result.scores.items():
        scores.append(_score_view(metric, score, first_claim=len(claims) + 1))
        claims |= scores[-1].claims
    quotes = {number: claim.quotes for number, claim in claims.items()}
    context = mark_quotes(result.context or [], quotes)
    located = {number for passage in context for stretch in passage for number in stretch.marks}
    return CaseView(result, scores, claims, context, located)


def _score_view(metric: str, result: MetricResult, first_claim: int) -> ScoreView:
    rest = dict(result.details or {})
    claims = _take(rest, "claims", _CLAIMS)
    passages = _take(rest, "passages", _PASSAGES)
    criteria = []
    reasons = rest.get("reasons")
    if isinstance(reasons, dict) and reasons.keys() <= rest.keys() - {"reasons"}:
        criteria = [(name, rest.pop(name), why) for name, why in rest.pop("reasons").items()]
    return ScoreView(metric, result, dict(enumerate(claims, first_claim)), criteria, passages, rest)


def _take(details: dict[str, Any], key: str, shape: TypeAdapter[list[Shape]]) -> list[Shape]:
    """A user's own metric may keep something else under the same key, which then stays."""
    try:
        found = shape.validate_python(details.get(key))
    except ValidationError:
        return []
    del details[key]
    return found
