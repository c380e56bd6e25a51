"""Finds a limit that shows only in refusals.

Most limits allow a second's worth at once, and a refusal comes back quickly. So calls start
evenly spaced and speed up, and the first refusals stop the rest. From then on the pace stays just
under the rate that was accepted, and creeps up, ever faster, in case the limit has risen.
"""

from dataclasses import dataclass, field

HEADROOM = 0.96
LONGEST_WAIT = 60.0

_START_PACE = 160.0
_START_CALLS = 48
_CALLS_TO_DOUBLE = 16
_MOST_DOUBLINGS = 20
_LONGEST_PATIENCE = 150
_WALL = 3  # Refusals in a row that mean the allowance is used up.
_STRAY_SHARE = 0.35
_STRAY_BURST = 6
_STRAY_SECONDS = 60


@dataclass(slots=True)
class LastSecond:
    """Counts what was sent in the last second, as [time of the first, amount] for each twentieth."""

    bins: list[list[float]] = field(default_factory=list)

    def add(self, now: float, amount: float) -> None:
        if self.bins and now - self.bins[-1][0] < 0.05:
            self.bins[-1][1] += amount
        else:
            self.bins = [*self._fresh(now), [now, amount]]

    def take_back(self, sent_at: float, amount: float) -> None:
        for entry in reversed(self.bins):
            if entry[0] <= sent_at:
                entry[1] = max(0, entry[1] - amount)
                return

    def total(self, now: float) -> float:
        return sum(amount for _, amount in self._fresh(now))

    def age(self, now: float) -> float:
        return max((now - first for first, _ in self._fresh(now)), default=0)

    def _fresh(self, now: float) -> list[list[float]]:
        return [entry for entry in self.bins if now - entry[0] < 1.025]


@dataclass(slots=True)
class Search:
    """Rates are in calls a second. Calls are numbered as they are sent."""

    estimate: float | None = None
    patience: float = _LONGEST_PATIENCE  # Calls before the pace is back up at the estimate.
    sent: int = 0
    cut_at: float = 0
    cut_number: int = 0
    refused_number: int = -1
    in_a_row: int = 0
    before_the_row: float = 0
    walls: int = 0
    best_between_refusals: float = 0
    strays_until: float = 0
    stray_excess: float = 0

    @property
    def pace(self) -> float:
        calls = self.sent - self.cut_number
        if self.estimate is None:
            base, doublings = _START_PACE, max(0, calls - _START_CALLS) / _CALLS_TO_DOUBLE
        else:
            base, doublings = self.estimate * HEADROOM, 0.06 * (calls / self.patience) ** 3
        return base * 2.0 ** min(doublings, _MOST_DOUBLINGS)

    def start_again(self, now: float) -> None:
        """Forgets the estimate, as the provider has now said what the limit is."""
        self._cut(now, None, _LONGEST_PATIENCE)
        self.in_a_row = self.walls = 0
        self.best_between_refusals = 0

    def refused(
        self, now: float, number: int, retry_after: float | None, calls: LastSecond
    ) -> float:
        """Slows down, and returns the seconds for which nothing should be sent."""
        gap = max(0, number - self.refused_number - 1)
        self.refused_number = max(number, self.refused_number)
        if gap:
            self.in_a_row = 0
            self.walls = 0
        self.in_a_row += 1
        if self.in_a_row == 1:
            self.before_the_row = calls.total(now)
        already_answered = number <= self.cut_number

        if now < self.strays_until:
            self.stray_excess = max(0, self.stray_excess - _STRAY_SHARE * (gap + 1)) + 1
            if self.stray_excess < _STRAY_BURST:
                return 0
            self.strays_until = 0
            self.before_the_row = calls.total(now)
            return self._hit_wall(now, retry_after)
        if self.walls and already_answered:
            return 0
        if self.in_a_row >= _WALL:
            return self._hit_wall(now, retry_after)
        return 0 if already_answered else self._trim(now, number, calls)

    def _hit_wall(self, now: float, retry_after: float | None) -> float:
        """Takes the last second's calls for the limit, and waits for the allowance to return."""
        if not self.walls and self.before_the_row:
            self._cut(now, self.before_the_row, 2 * self.before_the_row)
        else:
            self._cut(now, self.estimate, self.patience)
        self.best_between_refusals = 0
        self.walls += 1
        return min(LONGEST_WAIT, max(retry_after or 0, 2.0 ** min(self.walls - 1, 3)))

    def _trim(self, now: float, number: int, calls: LastSecond) -> float:
        """The allowance was empty at the last refusal too, so what went through is the rate."""
        accepted = number - self.cut_number - 1
        elapsed = max(now - self.cut_at, 1e-3)
        pace = min(self.pace, max(1 / elapsed, calls.total(now) / max(calls.age(now), 1e-3)))
        if self.estimate is None:
            estimate = pace
        else:
            estimate = min(pace, max(accepted / elapsed, pace / 2))
            if accepted >= 2 and pace < self.best_between_refusals / 2:
                # Going at half the speed did not help, so these refusals are not about speed.
                self._cut(now, self.best_between_refusals, _CALLS_TO_DOUBLE)
                self.strays_until = now + _STRAY_SECONDS
                self.stray_excess = 0
                return 0
            if accepted >= 3:
                self.best_between_refusals = max(self.best_between_refusals, estimate)
        self._cut(now, estimate, 60 * estimate)
        return 2 / estimate

    def _cut(self, now: float, estimate: float | None, patience: float) -> None:
        self.estimate = estimate and max(estimate, 1 / LONGEST_WAIT)
        self.patience = min(max(patience, 4), _LONGEST_PATIENCE)
        self.cut_at = now
        self.cut_number = self.sent
