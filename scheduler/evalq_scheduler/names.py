"""The names that producers and workers of every release must agree on."""

from typing import get_args

from evalq_core.spec.run_config import Queue

QUEUES: tuple[Queue, ...] = get_args(Queue)
# Free metrics and chord callbacks need no key and no model, so every worker takes this queue.
SHARED_QUEUE: Queue = "compute"

GENERATE_TASK = "evalq.generate"
SCORE_TASK = "evalq.score"
CALLBACK_TASK = "evalq.advance"
QUEUED_AT_HEADER = "evalq_queued_at"

# Lower goes first, as in Celery's Redis transport.
URGENT = 0
NORMAL = 3
SMALL_RUN_TASKS = 500


def broker_queue(queue: str) -> str:
    return f"evalq.{queue}"


def priority_of(tasks_in_run: int) -> int:
    """A small run goes ahead of larger ones, which take turns chunk by chunk."""
    return URGENT if tasks_in_run <= SMALL_RUN_TASKS else NORMAL
