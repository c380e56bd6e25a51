"""How long a task waits after a transient error."""

import random

FIRST_BACKOFF_SECONDS = 0.5
LONGEST_BACKOFF_SECONDS = 30.0
LONGEST_RETRY_AFTER_SECONDS = 120.0


def backoff(failures: int, retry_after: float | None = None) -> float:
    """The seconds before a retry: doubling, with jitter, and no less than the provider asks."""
    ceiling = min(FIRST_BACKOFF_SECONDS * 2.0 ** (failures - 1), LONGEST_BACKOFF_SECONDS)
    asked = min(retry_after or 0, LONGEST_RETRY_AFTER_SECONDS)
    return max(asked, random.uniform(ceiling / 2, ceiling))


def outage_wait(retry_after: float | None) -> float:
    """The 4 to 8 seconds between tries in an outage, so that the run goes on soon after it."""
    return backoff(5, retry_after)
