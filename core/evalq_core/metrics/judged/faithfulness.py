"""The share of an answer's claims that its context supports."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from evalq_core.cases.case import Answer, Case
from evalq_core.errors import ContextTooLong
from evalq_core.metrics.base import NO_CONTEXT, Score, Skip
from evalq_core.metrics.judged import claim_prompts
from evalq_core.metrics.judged.base import Judged, JudgeOptions
from evalq_core.metrics.judged.coverage import uncovered_sentences
from evalq_core.metrics.judged.evidence import QuoteFinder
from evalq_core.metrics.judged.quoting import joined
from evalq_core.metrics.judged.sections import in_parts, sections, smaller_sections
from evalq_core.providers.call_context import CallContext, Usage
from evalq_core.providers.tokens import estimate_tokens
from evalq_core.spec.model import ModelSpec

_MOST_CLAIMS_A_CALL = 25
_WINDOW_TOKENS_PER_CLAIM = 800
_CHARACTERS_IN_A_USUAL_CLAIM = 80
_MAY_BE_TOO_HIGH = "Faithfulness may be too high: uncovered sentences or invented quotes."
# Among sections, any support counts, and then any contradiction.
_PRECEDENCE = {"unsupported": 0, "contradicted": 1, "supported": 2}


@dataclass(frozen=True, slots=True)
class ClaimVerdict:
    verdict: str = "unsupported"
    evidence: str | None = None
    quote_dropped: bool = False

    @classmethod
    def read(cls, reply: dict[str, str], finder: QuoteFinder) -> "ClaimVerdict":
        evidence = finder.find(reply["evidence"])
        return cls(reply["verdict"], evidence, evidence is None and bool(reply["evidence"].strip()))

    @property
    def weight(self) -> tuple[int, bool, bool]:
        return _PRECEDENCE[self.verdict], self.evidence is not None, self.quote_dropped

    @property
    def is_unproven_support(self) -> bool:
        return self.verdict == "supported" and self.quote_dropped


class FaithfulnessOptions(JudgeOptions):
    context: Literal["passages", "tool_results", "both"] = "passages"


class Faithfulness(Judged[FaithfulnessOptions]):
    needs = frozenset({"context"})

    def score(self, case: Case, answer: Answer, call_context: CallContext) -> Score | Skip:
        if answer.context is None:
            return NO_CONTEXT
        context = joined(answer.context)
        claims, votes = self._first_reading(case, answer.text, context, call_context)
        if not claims:
            return Skip("no claims", {"claims": []})
        # Every vote is on the same claims, so that their verdicts can be compared.
        for vote in self.votes[len(votes) :]:
            votes.append(self._check(claims, context, call_context, vote))
        score = _tally(claims, votes)
        if uncovered := uncovered_sentences(answer.text, claims):
            score.details["uncovered"] = uncovered
        if uncovered or any(each.is_unproven_support for vote in votes for each in vote):
            call_context.note(_MAY_BE_TOO_HIGH)
        return score

    def estimate(self, case: Case, answer: Answer) -> list[tuple[ModelSpec, Usage]]:
        if answer.context is None or not answer.text.strip():
            return []
        text, context, size = answer.text, joined(answer.context), _CHARACTERS_IN_A_USUAL_CLAIM
        checks = []
        if len(self.votes) > 1 or not self._fits_one_call(case, text, context):
            claims = [text[start : start + size] for start in range(0, len(text), size)]
            plan = self._plan(claims, context)
            checks = [claim_prompts.check(claims[batch], section) for batch, section in plan]
        if self._fits_one_call(case, text, context):
            prompts = [claim_prompts.extract_and_check(case, text, context)]
            prompts += checks * (len(self.votes) - 1)
        else:
            prompts = [claim_prompts.extract(case, piece) for piece in self._pieces(case, text)]
            prompts += checks * len(self.votes)
        return [(self.model, prompt.usage) for prompt in prompts]

    def _fits_one_call(self, case: Case, answer: str, context: str) -> bool:
        prompt = claim_prompts.extract_and_check(case, answer, context)
        return bool(context.strip()) and self.room(prompt) >= 0

    def _first_reading(
        self, case: Case, answer: str, context: str, call_context: CallContext
    ) -> tuple[list[str], list[list[ClaimVerdict]]]:
        """The claims, and the first vote on them when the same call could give it."""
        if not answer.strip():
            return [], []
        if self._fits_one_call(case, answer, context):
            with suppress(ContextTooLong):
                found = self.ask(
                    claim_prompts.extract_and_check(case, answer, context), call_context
                )
                finder = QuoteFinder(context)
                findings = [ClaimVerdict.read(claim, finder) for claim in found["claims"]]
                return [claim["text"] for claim in found["claims"]], [findings]
        replies = in_parts(
            self._pieces(case, answer),
            lambda piece: self.ask(claim_prompts.extract(case, piece), call_context),
            lambda piece: smaller_sections(piece, overlap=False),
        )
        return [claim for _, reply in replies for claim in reply["claims"]], []

    def _pieces(self, case: Case, answer: str) -> list[str]:
        # A third of the room is for the piece, and the rest for its claims in the reply.
        return sections(answer, self.room(claim_prompts.extract(case, "")) // 3, overlap=False)

    def _plan(self, claims: list[str], context: str) -> Iterator[tuple[slice, str]]:
        """Batches of claims and sections of the context, such that each pair fits the judge."""
        if not context.strip():
            return
        size = min(_MOST_CLAIMS_A_CALL, self.judge.context_tokens // _WINDOW_TOKENS_PER_CLAIM + 1)
        for start in range(0, len(claims), size):
            batch = slice(start, min(start + size, len(claims)))
            for section in sections(context, self.room(claim_prompts.check(claims[batch], ""))):
                yield batch, section

    def _check(
        self, claims: list[str], context: str, call_context: CallContext, vote: int
    ) -> list[ClaimVerdict]:
        best = [ClaimVerdict()] * len(claims)
        for (batch, section), reply in in_parts(
            self._plan(claims, context),
            lambda part: self.ask(
                claim_prompts.check(claims[part[0]], part[1]), call_context, vote
            ),
            lambda part: _split(claims, *part),
        ):
            finder = QuoteFinder(section)
            for number, index in enumerate(range(batch.start, batch.stop), 1):
                finding = ClaimVerdict.read(reply[f"claim_{number}"], finder)
                best[index] = max(best[index], finding, key=lambda each: each.weight)
        return best


def _split(claims: list[str], batch: slice, section: str) -> list[tuple[slice, str]]:
    """Splits whichever is longer, the section or the claims. One pair means that neither can be."""
    smaller = smaller_sections(section)
    claims_are_longer = claim_prompts.check(claims[batch], "").usage.input_tokens > (
        2 * estimate_tokens(section)
    )
    middle = (batch.start + batch.stop) // 2
    if middle > batch.start and (claims_are_longer or len(smaller) == 1):
        return [(slice(batch.start, middle), section), (slice(middle, batch.stop), section)]
    return [(batch, each) for each in smaller]


def _tally(claims: list[str], votes: list[list[ClaimVerdict]]) -> Score:
    rows = [_row(claim, findings) for claim, *findings in zip(claims, *votes, strict=True)]
    verdicts = [finding.verdict for findings in votes for finding in findings]
    parts = {verdict: verdicts.count(verdict) / len(verdicts) for verdict in _PRECEDENCE}
    value = parts.pop("supported")
    details: dict[str, Any] = {"claims": rows}
    if len(votes) > 1:
        disputed = sum(len(set(row["votes"])) > 1 for row in rows)
        details["disagreement"] = parts["disagreement"] = disputed / len(rows)
    return Score(value, details, parts)


def _row(claim: str, findings: list[ClaimVerdict]) -> dict[str, Any]:
    """Shows the commonest verdict. In a tie, the claim is not shown as supported."""
    verdicts = [finding.verdict for finding in findings]
    shown = max(
        findings,
        key=lambda each: (verdicts.count(each.verdict), each.verdict != "supported", each.weight),
    )
    row: dict[str, Any] = {"text": claim, "verdict": shown.verdict, "evidence": shown.evidence}
    if shown.quote_dropped:
        row["quote_dropped"] = True
    if len(findings) > 1:
        row["votes"] = verdicts
    return row
