"""What an archive holds of a run. These shapes are version 1 of the format, and never change."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from evalq_core.record import Results
from evalq_core.spec.run_config import RunConfig

Count = Annotated[int, Field(ge=0, lt=2**31)]
Tokens = Annotated[int, Field(ge=0, lt=2**40)]
Amount = Annotated[float, Field(ge=0, le=1e12)]
Share = Annotated[float, Field(ge=0, le=1)]
Moment = Annotated[float, Field(ge=0, lt=1e11)]
Name = Annotated[str, Field(min_length=1, max_length=500, pattern=r"^[^\x00]*$")]


class RunFacts(BaseModel):
    """Leaves out what belongs to one database only: the run's owner, and the deploy's key."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)

    id: str = Field(pattern=r"^[0-9a-f]{12}$")
    group_id: Name
    benchmark: Name
    model: str | None
    prompt_version: str | None
    commit: str | None
    environment: str | None
    rescored_from: str | None
    dataset_fingerprint: Name
    cases: Annotated[Count, Field(ge=1)]
    limited_from: Count | None = None
    notes: list[str]
    concurrency: Count | None
    max_cost: Annotated[float, Field(ge=0)] | None
    spent: Amount
    presumed: Amount
    calls: Count
    refusals: Count
    unpriced_calls: Count
    resumes: Count
    created_at: Moment
    finished_at: Moment


class Heading(BaseModel):
    run: RunFacts
    config: RunConfig = Field(alias="protocol")
    record: Results


class ResultRow(NamedTuple):
    step: str
    position: int
    repeat: int
    status: Literal["answered", "scored", "skipped", "error"]
    value: Share | None
    latency: Amount | None
    cause: str | None
    reason: str | None
    attempts: Count
    failed_before: bool
    parts: dict[str, Share] | None
    details: dict[str, Any] | None
    output: str | None
    context: list[str] | None


class ChargeRow(NamedTuple):
    id: Name
    step: str
    model: str
    cost: Amount | None
    input_tokens: Tokens
    output_tokens: Tokens
    cache_read_tokens: Tokens
    cache_write_tokens: Tokens
    reasoning_tokens: Tokens
    inherited: bool
