"""Runs one task: claim its row, do the work, and turn whatever happens into a result."""

import logging
import re
import threading
import time

from evalq_core.errors import (
    CaseFailed,
    InputError,
    Interrupted,
    NoReply,
    PassingFailure,
    Rejected,
    RunBlocked,
    Unavailable,
)
from evalq_core.metrics.base import Metric, Skip, cause_of
from evalq_core.providers.scrub import scrub
from evalq_core.spec.target import ApplicationTarget
from evalq_core.store.slips import Claimed, Ending, PutBack, Slip
from evalq_core.store.tables import ANSWER
from evalq_core.targets.base import Target
from evalq_workers.loaded_runs import LoadedRun, LoadedRuns
from evalq_workers.rate_limit.limiter import Postponed
from evalq_workers.retries import backoff, outage_wait
from evalq_workers.task_meter import Shared, TaskMeter

log = logging.getLogger(__name__)
# Or Python would print these warnings over the progress bar of a run with no cluster.
log.addHandler(logging.NullHandler())

# How long a task waits for another worker, when this one has the wrong code for it.
PASS_ON_SECONDS = 1.0
_HTTP_STATUS = re.compile(r"\bHTTP [1-5]\d\d\b")


class Runner:
    def __init__(self, shared: Shared, runs: LoadedRuns) -> None:
        self._shared = shared
        self._runs = runs
        self._in_hand: set[tuple[str, int]] = set()
        self._pauses_logged: set[tuple[str, int]] = set()
        self._lock = threading.Lock()

    def run(self, run_id: str, task_id: int) -> float | None:
        """Returns the seconds after which the task should be delivered again, if it should."""
        key = run_id, task_id
        with self._lock:
            # The database would let this worker claim its own task a second time.
            if key in self._in_hand:
                return None
            self._in_hand.add(key)
        try:
            return self._claim_and_run(run_id, task_id)
        finally:
            self._in_hand.discard(key)

    def _claim_and_run(self, run_id: str, task_id: int) -> float | None:
        claimed_at = time.monotonic()
        receipt = self._shared.journal.submit(Slip(run_id, claim=task_id))
        task = receipt.claimed
        if task is None:
            return None
        try:
            loaded = self._runs.get(run_id, receipt.resumes)
        except Unavailable:
            self._shared.journal.submit(Slip(run_id, task, result=PutBack()))
            return None
        meter = TaskMeter(self._shared, loaded, task, claimed_at)
        result, pause, error = self._attempt(loaded, task, meter)
        if pause:
            loaded.active = False
        meter.finish(result, pause)
        _log(run_id, task, result, error)
        if pause and self._is_new_pause(run_id, receipt.resumes):
            log.warning("paused the run", extra=_fields(run_id, task, error))
        return result.delay if isinstance(result, PutBack) else None

    def _is_new_pause(self, run_id: str, resumes: int) -> bool:
        """Every task in flight meets the same obstacle."""
        with self._lock:
            is_new = (run_id, resumes) not in self._pauses_logged
            self._pauses_logged.add((run_id, resumes))
        return is_new

    def _attempt(
        self, loaded: LoadedRun, task: Claimed, meter: TaskMeter
    ) -> tuple[Ending | PutBack, str | None, BaseException | None]:
        """The task's result, any reason to pause its run, and the error behind either."""
        try:
            step = loaded.step(task.step)
        except InputError as error:
            worker = self._shared.presence.worker
            if worker.embedded:
                return PutBack(), str(error), error
            meter.note(f"The worker on {worker.host} left tasks to others. {error}")
            return PutBack(delay=PASS_ON_SECONDS), None, error
        try:
            meter.check()
            ending = (
                _score(step, task, meter)
                if isinstance(step, Metric)
                else _answer(step, task, meter)
            )
        except Postponed as postponed:
            return PutBack(postponed.delay), None, None
        except Interrupted:
            return PutBack(), None, None
        except RunBlocked as error:
            return PutBack(), str(error), error
        except (Exception, SystemExit) as error:
            return *_after_failure(loaded, task, error), error
        if meter.has_called:
            loaded.breakers[task.step].succeeded()
        return ending, None, None


def _answer(target: Target, task: Claimed, meter: TaskMeter) -> Ending:
    generation = target.answer(task.case, meter)
    marks = {"cut_off": generation.cut_off, "unmetered": not generation.metered}
    return Ending(
        "answered",
        output=generation.text,
        context=generation.context,
        latency=generation.latency,
        parts={mark: 1.0 for mark, applies in marks.items() if applies} or None,
    )


def _score(metric: Metric, task: Claimed, meter: TaskMeter) -> Ending:
    if task.answer is None:
        return Ending("error", cause="target", reason="the case has no recorded output")
    outcome = metric.score(task.case, task.answer, meter)
    if isinstance(outcome, Skip):
        cause, details = cause_of(outcome), outcome.details or None
        return Ending("skipped", cause=cause, reason=outcome.reason, details=details)
    if not all(0 <= value <= 1 for value in (outcome.value, *outcome.parts.values())):
        raise CaseFailed("the metric gave a value that is not between 0 and 1")
    return Ending("scored", outcome.value, details=outcome.details, parts=outcome.parts or None)


def _after_failure(
    loaded: LoadedRun, task: Claimed, error: BaseException
) -> tuple[Ending | PutBack, str | None]:
    breaker = loaded.breakers[task.step]
    if isinstance(error, PassingFailure):
        if _may_wait_out(loaded, task, error) and breaker.is_outage(task.failed_before):
            return PutBack(outage_wait(error.retry_after), failed=True, is_attempt=False), None
        failures = task.attempts + 1
        if failures < loaded.run.protocol.max_attempts:
            return PutBack(backoff(failures, error.retry_after), failed=True), None
        return Ending("error", reason=f"{error} (after {failures} attempts)"), None
    if isinstance(error, Rejected):
        ending = Ending("error", cause="rejected", reason=str(error), details=error.details or None)
        # A case that was rejected before proves nothing new, and must not pause every resume.
        if not task.failed_before and breaker.is_same_rejection_again(str(error)):
            return (
                ending,
                f"Case after case gets the same rejection. Check the key and the balance. {error}",
            )
        return ending, None
    if isinstance(error, CaseFailed):
        return Ending("error", reason=str(error), details=error.details or None), None
    return Ending("error", reason=scrub(f"unexpected {type(error).__name__}: {error}")), None


def _may_wait_out(loaded: LoadedRun, task: Claimed, error: PassingFailure) -> bool:
    """Not for the application, whose failures are the finding, nor for calls that may be billed."""
    protocol = loaded.run.protocol
    is_application = task.step == ANSWER and isinstance(protocol.target, ApplicationTarget)
    return protocol.max_attempts > 1 and not is_application and not isinstance(error, NoReply)


def _log(run_id: str, task: Claimed, result: Ending | PutBack, error: BaseException | None) -> None:
    event: str
    if isinstance(result, Ending):
        event = result.status
        level = logging.WARNING if event == "error" else logging.DEBUG
    else:
        level, event = (logging.INFO, "retry") if result.failed else (logging.DEBUG, "put back")
    if log.isEnabledFor(level):
        log.log(level, event, extra=_fields(run_id, task, error))


def _fields(run_id: str, task: Claimed, error: BaseException | None) -> dict[str, object]:
    """An error's message may quote a case's text, so it stays in the database."""
    ids = {"run": run_id, "case": task.case.id, "metric": task.step, "task": task.id}
    fields: dict[str, object] = {**ids, "attempt": task.attempts + 1}
    if error is not None:
        status = _HTTP_STATUS.search(str(error))
        fields["cause"] = type(error).__name__ + (f", {status[0]}" if status else "")
    return fields
