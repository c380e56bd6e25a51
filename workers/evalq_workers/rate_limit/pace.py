"""When the next call to one model may go. Pure arithmetic: the caller brings the clock."""

from dataclasses import dataclass, field

from evalq_core.providers.call_context import Announcement, Call, Usage
from evalq_core.spec.model import RateLimit
from evalq_workers.rate_limit.announced import MINUTE, AnnouncedLimit
from evalq_workers.rate_limit.routine_refusals import RoutineRefusals
from evalq_workers.rate_limit.search import HEADROOM, LONGEST_WAIT, LastSecond, Search

IDLE_SECONDS = 120
_CATCH_UP = 0.02  # A call that goes this late does not delay the next one.
_TOKEN_MARGIN = 1.02  # Tokens are estimated, where calls are counted.
_WORKER_SECONDS = 5
_NOT_CONFIGURED = RateLimit()


@dataclass(frozen=True, slots=True)
class SentCall:
    """A call that was let through, with the tokens that it was expected to take."""

    call: Call
    sent_at: float
    number: int
    tokens: float


@dataclass(slots=True)
class Pace:
    """All that is known of one model's limit. Each call keeps the next waiting for its cost."""

    free_at: float = 0
    last_sent_at: float = 0
    refusing_since: float | None = None
    requests: AnnouncedLimit = field(default_factory=AnnouncedLimit)
    tokens: AnnouncedLimit = field(default_factory=AnnouncedLimit)
    search: Search = field(default_factory=Search)
    routine: RoutineRefusals = field(default_factory=RoutineRefusals)
    recent_calls: LastSecond = field(default_factory=LastSecond)
    recent_tokens: LastSecond = field(default_factory=LastSecond)
    replies: int = 0
    mean_estimated_input: float = 0
    mean_input: float = 0
    mean_output: float = 0
    workers: dict[str, float] = field(default_factory=dict)

    def expected_tokens(self, call: Call) -> float:
        if not self.replies:
            return call.input_tokens + ((call.model and call.model.max_output_tokens) or 0)
        if not self.mean_estimated_input:
            return self.mean_input + self.mean_output
        return call.input_tokens * self.mean_input / self.mean_estimated_input + self.mean_output

    def cost(self, call: Call, tokens: float) -> float:
        """The seconds of the strictest limit that a call uses up."""
        return min(LONGEST_WAIT, max(1 / self.search.pace, self._stated_cost(call, 1, tokens)))

    def attend(self, worker: str, now: float) -> None:
        """Keeps count of the workers, who split the limit between them if Redis is lost."""
        self.workers = {
            name: seen for name, seen in self.workers.items() if now - seen < _WORKER_SECONDS
        }
        self.workers[worker] = now

    def send(self, call: Call, now: float, sharers: int = 1) -> SentCall:
        tokens = self.expected_tokens(call)
        self.free_at = max(self.free_at, now - _CATCH_UP) + sharers * self.cost(call, tokens)
        self.last_sent_at = max(self.last_sent_at, now)
        self.recent_calls.add(now, sharers)
        self.recent_tokens.add(now, sharers * tokens)
        self.search.sent += sharers
        return SentCall(call, now, self.search.sent, tokens)

    def accepted(self, refusals: int) -> None:
        self.refusing_since = None
        self.routine.accepted(refusals)

    def refused(self, sent: SentCall, now: float, retry_after: float, refusals: int) -> None:
        if self.refusing_since is None:
            self.refusing_since = now
        self.recent_calls.take_back(sent.sent_at, 1)
        self.recent_tokens.take_back(sent.sent_at, sent.tokens)
        if self.routine.refused(refusals):
            self.search.start_again(now)
        if self.routine.expects(refusals):
            return
        pause = self.search.refused(now, sent.number, sent.sent_at, retry_after, self.recent_calls)
        if pause:
            self.free_at = max(self.free_at, now + min(pause, LONGEST_WAIT))

    def hear(
        self, sent: SentCall, now: float, requests: Announcement | None, tokens: Announcement | None
    ) -> None:
        before = (self.requests.per_second, self.tokens.per_second)
        if requests:
            self.requests.hear(requests, 1, self.recent_calls.total(now))
        if tokens:
            self.tokens.hear(tokens, max(1, sent.tokens), self.recent_tokens.total(now))
        if before != (self.requests.per_second, self.tokens.per_second):
            self.search.start_again(now)
            self._wait_out_the_last_second(sent.call, now)

    def used(self, sent: SentCall, now: float, usage: Usage) -> None:
        actual = usage.input_tokens + usage.output_tokens
        if actual <= 0:  # The provider reports no usage.
            return
        self.replies += 1
        weight = 1 / min(self.replies, 20)
        self.mean_estimated_input += weight * (sent.call.input_tokens - self.mean_estimated_input)
        self.mean_input += weight * (usage.input_tokens - self.mean_input)
        self.mean_output += weight * (usage.output_tokens - self.mean_output)
        error = self.cost(sent.call, actual) - self.cost(sent.call, sent.tokens)
        self.free_at = min(self.free_at + error, now + LONGEST_WAIT)

    def _wait_out_the_last_second(self, call: Call, now: float) -> None:
        """Calls sent before the limit was known count against it too."""
        owed = self._stated_cost(call, self.recent_calls.total(now), self.recent_tokens.total(now))
        self.free_at = max(self.free_at, now + min(1, owed - self.recent_calls.age(now)))

    def _stated_cost(self, call: Call, calls: float, tokens: float) -> float:
        tokens *= _TOKEN_MARGIN
        configured = (call.model and call.model.rate_limit) or _NOT_CONFIGURED
        limits = (
            (calls, self.requests.per_second),
            (tokens, self.tokens.per_second),
            (calls * MINUTE, configured.requests_per_minute),
            (tokens * MINUTE, configured.tokens_per_minute),
        )
        return max((amount / limit for amount, limit in limits if limit), default=0) / HEADROOM
