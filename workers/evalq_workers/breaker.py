"""Tells one case's failure from a fault that every case of a step is meeting."""

import re
import time

SAME_REJECTIONS_TO_PAUSE = 10
FAILURES_OF_AN_OUTAGE = 16
OUTAGE_PATIENCE_SECONDS = 120
UNANSWERED_CASES_TO_PAUSE = 10
UNANSWERED_SECONDS_TO_PAUSE = 60

_IDS_AND_NUMBERS = re.compile(r"\S*\d\S*")


class Breaker:
    """A circuit breaker for one step of one run. Threads share it; a lost count does no harm."""

    def __init__(self, cases: int) -> None:
        self._rejections_to_pause = max(2, min(SAME_REJECTIONS_TO_PAUSE, cases))
        self._rejection = ""
        self._rejections = 0
        self._has_worked = False
        self._new_failures = 0
        self._outage_began: float | None = None
        self._unanswered = 0
        self._unanswered_since = 0.0

    def succeeded(self) -> None:
        self._has_worked = True
        self._rejections = self._new_failures = self._unanswered = 0
        self._outage_began = None

    def is_same_rejection_again(self, message: str) -> bool:
        """Whether case after case has now had this rejection, with no success in between."""
        rejection = _IDS_AND_NUMBERS.sub("", message)
        self._rejections = self._rejections + 1 if rejection == self._rejection else 1
        self._rejection = rejection
        return self._rejections >= self._rejections_to_pause

    def never_answers(self, failed_before: bool) -> bool:
        """Whether case after case has got no answer, for longer than a restart takes.

        A case that failed before does not count: a few that always hang are a finding.
        """
        if not self._unanswered:
            self._unanswered_since = time.monotonic()
        self._unanswered += not failed_before
        lasted = time.monotonic() - self._unanswered_since
        return (
            self._unanswered >= UNANSWERED_CASES_TO_PAUSE and lasted >= UNANSWERED_SECONDS_TO_PAUSE
        )

    def is_outage(self, failed_before: bool) -> bool:
        """Whether a provider that was working has lately failed case after case."""
        self._new_failures += not failed_before
        if not self._has_worked or self._new_failures < FAILURES_OF_AN_OUTAGE:
            return False
        self._outage_began = began = self._outage_began or time.monotonic()
        return time.monotonic() - began < OUTAGE_PATIENCE_SECONDS
