"""A rate limit that a provider announces, and the period that it is for."""

import math
from dataclasses import dataclass

from evalq_core.providers.call_context import Announcement

SECOND = 1
MINUTE = 60
# In doubt, a limit of this many calls is taken to be for a minute.
_TOO_MANY_FOR_A_SECOND = 600


@dataclass(slots=True)
class AnnouncedLimit:
    """An announced limit. Headers do not name its period, so that is worked out from the resets."""

    limit: float | None = None
    period: int | None = None
    long_reset_seen: bool = False

    @property
    def per_second(self) -> float | None:
        return self.limit / self.period if self.limit and self.period else None

    def hear(self, said: Announcement, call_size: float, last_second: float) -> None:
        """Takes in an announcement, given how much one call, and the last second's, took."""
        self.limit = said.limit
        self.long_reset_seen |= said.reset is not None and said.reset > 1.1 * SECOND
        self.period = self._period(said, call_size, last_second)

    def _period(self, said: Announcement, call_size: float, last_second: float) -> int | None:
        if self.long_reset_seen or said.reset is None or said.remaining is None:
            return MINUTE
        used = said.limit - said.remaining
        sixtieth = said.limit / MINUTE
        if said.remaining < sixtieth:  # What is left of this second's part of a minute's limit.
            return self.period or (MINUTE if sixtieth >= call_size else SECOND)
        large = said.limit >= _TOO_MANY_FOR_A_SECOND * call_size
        if large and used > 2 * (last_second + call_size):  # More is gone than a second explains.
            return self.period or MINUTE
        if used > sixtieth + (call_size if self.period == MINUTE else 0):
            return SECOND  # A minute's limit could not give this much back within a second.
        if self.period:
            return self.period
        for period in (MINUTE, SECOND):  # A bucket's reset is the time to refill what was used.
            if used and math.isclose(said.reset, period * used / said.limit, rel_tol=0.02):
                return period
        # A wrong "minute" is sixty times too slow, so a small figure waits for better evidence.
        return MINUTE if large else None
