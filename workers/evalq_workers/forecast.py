"""What to set aside, against a run's money cap, for a call whose reply is not yet known."""

from evalq_core.providers.call_context import Call, Charge, Usage
from evalq_core.providers.prices import cost_of

UNSEEN_OUTPUT_TOKENS = 4096
# Of the cap, what one embeddings request that several tasks share may cost.
REQUEST_SHARE = 0.01


class Forecast:
    """The expected cost of a call in one step of one run, learnt from the replies so far.

    Until the first, a resumed run's calls are taken to cost its `mean_cost` so far.
    """

    def __init__(self, mean_cost: float = 0.0) -> None:
        self._mean_cost = mean_cost
        self._replies = 0
        self._longest_output = 0
        self._input_ratio = 1.0
        self._dearest = 0.0

    def observe(self, call: Call, charge: Charge) -> None:
        if charge.cost is None:
            return
        self._replies += 1
        self._longest_output = max(self._longest_output, charge.usage.output_tokens)
        self._dearest = max(self._dearest, charge.cost)
        if call.input_tokens:
            ratio = charge.usage.input_tokens / call.input_tokens
            self._input_ratio = max(self._input_ratio, ratio)

    def observe_application(self) -> None:
        """Counts an application's answer, which tells its cost even when it reports nothing."""
        self._replies = max(self._replies, 1)

    def costs(self, call: Call, cap: float) -> tuple[float, float]:
        """A cautious cost, to reserve, and a likely one."""
        cautious, likely = self._from_replies(call, cap)
        if not self._replies:
            likely = max(likely, self._mean_cost)
        return max(cautious, likely), likely

    def _from_replies(self, call: Call, cap: float) -> tuple[float, float]:
        if call.model is None:
            # Nothing is known of an application's usage, so its first call goes alone.
            return (2 * self._dearest if self._replies else cap), self._dearest
        # The fewer replies seen, the less their lengths say about the next.
        assumed = max(2 * self._longest_output, UNSEEN_OUTPUT_TOKENS * 4 // (4 + self._replies))
        cautious = max(call.model.max_output_tokens or assumed, self._longest_output)
        input_tokens = round(call.input_tokens * self._input_ratio)
        reserved, likely = (
            cost_of(call.model, Usage(input_tokens, 0 if call.embedding else output_tokens)) or 0.0
            for output_tokens in (cautious, self._longest_output)
        )
        return (max(reserved, cap * REQUEST_SHARE) if call.embedding else reserved), likely
