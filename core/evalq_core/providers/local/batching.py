"""Merging the inputs of concurrent tasks into batches of about one length."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from queue import SimpleQueue

from evalq_core.providers.call_context import CallContext
from evalq_core.providers.local.network import Floats
from evalq_core.providers.local.tokenizer import Tokens

# Larger batches are no faster on a CPU, and make an interrupt wait.
_BATCH_TOKENS = 512
_MOST_PADDING = 0.1
# A task with a book to embed takes turns with the others.
_INPUTS_A_TURN = 128
_SECONDS_BETWEEN_CHECKS = 0.25


@dataclass(frozen=True, slots=True)
class _Job:
    tokens: Tokens
    result: Future[Floats] = field(default_factory=Future)


class Batcher:
    """Runs a model in rounds. No input waits: a round takes what arrived during the one before."""

    def __init__(self, compute: Callable[[Sequence[Tokens]], Sequence[Floats]]) -> None:
        self._compute = compute
        self._waiting: SimpleQueue[list[_Job]] = SimpleQueue()
        self._runner = ThreadPoolExecutor(1, "evalq-local-model")

    def run(self, inputs: Sequence[Tokens], call_context: CallContext) -> list[Floats]:
        results = []
        for start in range(0, len(inputs), _INPUTS_A_TURN):
            call_context.check()
            jobs = [_Job(tokens) for tokens in inputs[start : start + _INPUTS_A_TURN]]
            futures = [job.result for job in jobs]
            try:
                self._waiting.put(jobs)
                self._runner.submit(self._run_round)
                while wait(futures, _SECONDS_BETWEEN_CHECKS).not_done:
                    call_context.check()
            finally:
                for future in futures:
                    future.cancel()
            results += [future.result() for future in futures]
        return results

    def _run_round(self) -> None:
        jobs = []
        while not self._waiting.empty():
            jobs += self._waiting.get()
        for batch in _by_length(jobs):
            if wanted := [job for job in batch if job.result.set_running_or_notify_cancel()]:
                self._run_batch(wanted)

    def _run_batch(self, batch: list[_Job]) -> None:
        try:
            finished = list(zip(batch, self._compute([job.tokens for job in batch]), strict=True))
        except Exception as error:
            if len(batch) == 1:
                batch[0].result.set_exception(error)
                return
            # Alone, a bad input fails only its own task.
            for job in batch:
                self._run_batch([job])
        else:
            for job, row in finished:
                job.result.set_result(row)


def _by_length(jobs: list[_Job]) -> Iterator[list[_Job]]:
    batch: list[_Job] = []
    tokens = 0
    for job in sorted(jobs, key=lambda job: len(job.tokens)):
        length = len(job.tokens)
        padded = length * (len(batch) + 1)
        if batch and (padded > _BATCH_TOKENS or tokens + length < padded * (1 - _MOST_PADDING)):
            yield batch
            batch, tokens = [], 0
        batch.append(job)
        tokens += length
    if batch:
        yield batch
