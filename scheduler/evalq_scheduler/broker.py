"""What evalq needs of a broker, beyond carrying Celery's messages. All of it is disposable."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from kombu import Connection, Exchange, Producer

if TYPE_CHECKING:
    from redis import Redis


class Broker(ABC):
    """The interface of a broker. A method that cannot reach it raises Unavailable."""

    redis: "Redis | None" = None

    @abstractmethod
    def connection(self) -> Connection: ...

    @abstractmethod
    def ping(self) -> None: ...

    def batching(self, producer: Producer) -> AbstractContextManager[object]:
        """Lets the producer's messages travel together."""
        return nullcontext()

    def publish(
        self, producer: Producer, queue: str, priority: int, headers: dict[str, Any], body: object
    ) -> None:
        """Sends a task's message. Workers declare the queues, and sweepers resend what is lost."""
        producer.publish(
            json.dumps(body),
            exchange="",
            routing_key=queue,
            priority=priority,
            delivery_mode=Exchange.PERSISTENT_DELIVERY_MODE,
            content_type="application/json",
            content_encoding="utf-8",
            headers=headers,
            correlation_id=headers["id"],
        )

    @abstractmethod
    def open_chord(self, chord_id: str, part_ids: Sequence[str], queued_at: float) -> None:
        """Records a chord's parts. Its id is its run's, a hyphen and a token."""

    def oldest_chord_at(self, run_id: str) -> float | None:
        """When the run's oldest open chord was queued, or None if it has none.

        A broker that cannot be emptied need not keep track.
        """
        return -math.inf

    @abstractmethod
    def close_parts(self, chord_id: str, part_ids: Sequence[str]) -> bool:
        """Counts parts as done. True once for each chord, however often they are delivered."""

    @abstractmethod
    def oldest_queued_at(self, queue: str, priority: int) -> float | None:
        """When the message that is next in line was queued, by the database's clock."""

    @abstractmethod
    def depth(self, queue: str) -> int: ...

    @abstractmethod
    def forget(self, run_id: str) -> None:
        """Drops whatever is left of a run that has stopped."""

    @abstractmethod
    def close(self) -> None: ...
