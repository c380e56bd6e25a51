"""Named criteria that a judge rates, and the score that is computed from its ratings."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from evalq_core.metrics.base import Score
from evalq_core.metrics.judged.base import TEXT, record
from evalq_core.providers.judge import judge_prompt
from evalq_core.providers.prompt import Prompt
from evalq_core.providers.verdict import Schema
from evalq_core.spec.base import Spec
from evalq_core.spec.metric import safe_name

_TOKENS_PER_RATING = 60
_KEYS_OF_DETAILS = {"reasons", "votes", "disagreement"}


class Criterion(Spec):
    name: str
    description: str = Field(min_length=1)
    direction: Literal["higher_is_better", "lower_is_better"]
    scale: tuple[int, int] = (0, 5)
    weight: float = Field(default=1, gt=0, le=1000)

    @model_validator(mode="before")
    @classmethod
    def _states_its_direction(cls, given: Any) -> Any:
        # No default: with one, a criterion such as "rudeness" would quietly reward the fault.
        if isinstance(given, dict) and given.keys() <= cls.model_fields.keys() - {"direction"}:
            raise ValueError(
                f"criterion {given.get('name')!r} needs a `description`, and a `direction` "
                "of higher_is_better or lower_is_better"
            )
        return given

    @field_validator("name")
    @classmethod
    def _is_a_free_name(cls, name: str) -> str:
        if name in _KEYS_OF_DETAILS:
            raise ValueError(f"{name!r} is a key of the score's details; choose another name")
        return safe_name(name)

    @model_validator(mode="after")
    def _scale_rises(self) -> Self:
        if self.scale[0] >= self.scale[1]:
            raise ValueError("write `scale` as [lowest, highest]; `direction` says which is good")
        return self

    def merit(self, rating: int) -> float:
        """A rating from 0 to 1, higher being better whatever the direction."""
        low, high = self.scale
        gained = rating - low if self.direction == "higher_is_better" else high - rating
        return gained / (high - low)


def describe(criteria: Sequence[Criterion]) -> str:
    return "\n".join(
        f"- {each.name} ({each.scale[0]} to {each.scale[1]}): {each.description}"
        for each in criteria
    )


def ratings_schema(criteria: Sequence[Criterion]) -> Schema:
    ratings = {}
    for criterion in criteria:
        low, high = criterion.scale
        score = {"type": "integer", "minimum": low, "maximum": high}
        ratings[criterion.name] = record(reason=TEXT, score=score)
    return record(**ratings)


def rating_prompt(
    name: str, instructions: str, blocks: list[str], criteria: Sequence[Criterion]
) -> Prompt:
    reply_tokens = _TOKENS_PER_RATING * len(criteria)
    return judge_prompt(name, instructions, blocks, ratings_schema(criteria), reply_tokens)


def tally(criteria: Sequence[Criterion], replies: Sequence[dict[str, Any]]) -> Score:
    """The score of the votes. Each rating is their mean, with the nearest vote's reason."""
    details: dict[str, Any] = {}
    reasons, votes, parts, spreads = {}, {}, {}, []
    for criterion in criteria:
        name = criterion.name
        ratings = [int(reply[name]["score"]) for reply in replies]
        merits = [criterion.merit(rating) for rating in ratings]
        details[name] = fmean(ratings) if len(ratings) > 1 else ratings[0]
        distances = [abs(rating - details[name]) for rating in ratings]
        reasons[name] = replies[distances.index(min(distances))][name]["reason"]
        votes[name] = ratings
        parts[name] = fmean(merits)
        spreads.append(max(merits) - min(merits))
    # Rounded so that 12 of 15 is 0.8, and not a hair under a gate's minimum of 0.8.
    value = round(fmean(parts.values(), [criterion.weight for criterion in criteria]), 12)
    details["reasons"] = reasons
    if len(replies) > 1:
        details["votes"] = votes
        details["disagreement"] = parts["disagreement"] = fmean(spreads)
    return Score(value, details, parts)
