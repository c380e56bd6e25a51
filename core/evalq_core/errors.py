"""The ways things go wrong. Each class stands for one response, so callers never parse messages."""

from typing import Any


class EvalqError(Exception):
    """Carries a message fit for a user: what is wrong, where, and the fix. Never a secret."""


class InputError(EvalqError, ValueError):
    """Bad input or settings, found before anything was spent."""


class NotFound(InputError):
    """No run, case or benchmark has that name."""


class Unavailable(EvalqError):
    """The database or the broker cannot be reached."""


class CaseFailed(EvalqError):
    """This case cannot succeed, and trying again would not help. It becomes an error row."""

    def __init__(self, message: str, details: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.details = details or {}


class ContextTooLong(CaseFailed):
    """The model refused the prompt for its length. A metric may split its text and go on."""


class Rejected(CaseFailed):
    """An unexplained 400 or 422. The same one for case after case means the account is at fault."""


class TransientError(EvalqError):
    """A timeout, a dropped connection or a 5xx. The task is tried again after a backoff."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


PassingFailure = TransientError  # Its name in release 0.1.0.


class NoReply(TransientError):
    """A request was sent and nothing came back, so it may have been billed unseen."""


class RunBlocked(EvalqError):
    """No case can succeed until a person acts: no credit, a wrong key or model. The run pauses."""


class Interrupted(BaseException):
    """The run or the worker stopped while a task waited for its permit. The task is put back.

    Not an Exception, so that the `except Exception` in a user's metric cannot make it an error.
    """
