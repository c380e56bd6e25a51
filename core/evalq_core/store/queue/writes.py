"""What a task asks of the database, and what it gets back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from evalq_core.cases.case import Answer, Case
from evalq_core.providers.call_context import Charge


@dataclass(frozen=True, slots=True)
class Claimed:
    """A task that this worker now holds. `answer` is None while there is none to score."""

    id: int
    step: str
    position: int
    repeat: int
    attempts: int
    failed_before: bool
    first_claim: bool
    case: Case
    answer: Answer | None


@dataclass(frozen=True, slots=True)
class TaskResult:
    """A task's final state."""

    status: str
    value: float | None = None
    latency: float | None = None
    cause: str | None = None
    reason: str | None = None
    parts: dict[str, float] | None = None
    details: dict[str, Any] | None = None
    output: str | None = None
    context: list[str] | None = None


@dataclass(frozen=True, slots=True)
class Requeue:
    """Gives a task up. With a `delay`, Celery itself sends it again after that many seconds.

    A failure uses up one of the task's attempts, unless `is_attempt` is false.
    """

    delay: float | None = None
    failed: bool = False
    is_attempt: bool = True


@dataclass(frozen=True, slots=True)
class ReservationRequest:
    """Asks to start a call. `amount` is reserved; `likely` decides whether one last call fits.

    `target_limit` is set for a call to a target that has a concurrency of its own.
    """

    id: str
    amount: float = 0.0
    likely: float = 0.0
    run_limit: int | None = None
    target_limit: int | None = None


@dataclass(slots=True)
class Slip:
    """Everything on one slip is stored together or not at all. Charges are keyed by unique ids.

    `server` is a model and the address at which the task called it.
    """

    run_id: str
    task: Claimed | None = None
    claim: int | None = None
    recall: Sequence[str] = ()
    hold: ReservationRequest | None = None
    release: str | None = None
    charges: dict[str, Charge] = field(default_factory=dict)
    presumed: float = 0.0
    calls: int = 0
    refusals: int = 0
    cache: dict[str, bytes] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    server: tuple[str, str] | None = None
    pause: str | None = None
    result: TaskResult | Requeue | None = None


@dataclass(slots=True)
class Receipt:
    """`active` is whether this worker may go on with the run. `waiting`: its hold must wait."""

    active: bool = False
    resumes: int = 0
    claimed: Claimed | None = None
    cached: dict[str, bytes] = field(default_factory=dict)
    waiting: bool = False
