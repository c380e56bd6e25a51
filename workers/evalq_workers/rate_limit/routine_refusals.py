"""Notices a provider that turns each call away once or twice, however slowly they come.

Slowing down saves no refusal there, so the refusals that every call meets are not held against
the pace. One more than that is.
"""

from dataclasses import dataclass

_ROUNDS = 3
_MOST_ROUTINE_REFUSALS = 3


@dataclass(slots=True)
class RoutineRefusals:
    """The refusals that every call meets. `refusals` is how many a call had met before."""

    rounds: int = 0  # A retry got in and a new call did not, with no new call let in since.
    needed: int = 0
    retry_got_in: bool = False

    def accepted(self, refusals: int) -> None:
        if 0 < refusals <= _MOST_ROUTINE_REFUSALS:
            self.needed, self.retry_got_in = refusals, True
        else:
            self.rounds, self.needed, self.retry_got_in = 0, 0, False

    def refused(self, refusals: int) -> bool:
        """Whether this is the refusal that shows the pattern."""
        if refusals or not self.retry_got_in:
            return False
        self.retry_got_in = False
        self.rounds += 1
        return self.rounds == _ROUNDS

    def expects(self, refusals: int) -> bool:
        return self.rounds >= _ROUNDS and refusals < self.needed
