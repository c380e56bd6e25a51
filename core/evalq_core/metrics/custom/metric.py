"""A user's own function or class as a metric."""

import asyncio
import inspect
import json
import threading
from collections.abc import Callable, Set
from contextlib import suppress
from decimal import Decimal
from functools import partial
from numbers import Real
from typing import Any

from pydantic import Field

from evalq_core import usercode
from evalq_core.cases.case import Answer, Case
from evalq_core.errors import CaseFailed, InputError, RunBlocked, TransientError, UserFault
from evalq_core.jsontext import to_json
from evalq_core.metrics.base import Metric, Score, Skip
from evalq_core.metrics.custom.parameters import (
    PROVIDED,
    SKIPS,
    Parameters,
    arguments,
    asks_for_transcript,
    checked_options,
    parameters_of,
    without_options,
)
from evalq_core.metrics.options import validated
from evalq_core.providers.call_context import CallContext
from evalq_core.providers.scrub import excerpt, secrets_in_environment
from evalq_core.spec.base import Spec
from evalq_core.spec.metric import MetricSpec, safe_name
from evalq_core.spec.version import Version
from evalq_core.time_limit import run_within

_MOST_DETAIL_CHARACTERS = 1_000_000
_MOST_PARTS = 50


class Settings(Spec):
    """The options that are evalq's own."""

    timeout: float = Field(default=60, gt=0, le=86_400)
    version: Version | None = None


def too_slow(seconds: float) -> CaseFailed:
    return CaseFailed(f"The metric ran for over {seconds:g} s. Raise its `timeout`.")


class CustomMetric(Metric):
    """A user's metric.

    A class takes the options once in each process; a function, at each call.
    """

    def __init__(self, spec: MetricSpec, code_root: str | None) -> None:
        self._reference = spec.kind
        self._code = usercode.load(spec.kind, code_root)
        self._parameters = _scoring_parameters(self._code)
        options = dict(spec.options)
        takes = parameters_of(self._code) if inspect.isclass(self._code) else self._parameters
        own = {key: options[key] for key in Settings.model_fields if key in options}
        if "version" in takes or any(each.kind is each.VAR_KEYWORD for each in takes.values()):
            own.pop("version", None)  # The code has an option of that name.
        options = {key: value for key, value in options.items() if key not in own}
        settings = validated(Settings, own)
        self.timeout = settings.timeout
        self.version = settings.version or usercode.source_hash(self._code)
        if inspect.isclass(self._code):
            checked_options(self._parameters, {}, PROVIDED)
            self._parameters = without_options(self._parameters, {})
            self._options = checked_options(parameters_of(self._code), options, ())
        else:
            self._options = checked_options(self._parameters, options, PROVIDED)
            self._parameters = without_options(self._parameters, options)
        self.reads_transcript = asks_for_transcript(self._parameters)
        self._lock = threading.Lock()
        self._scorer: Callable[..., Any] | None = None

    def lacks(self, columns: Set[str], metadata_columns: Set[str]) -> list[str]:
        required = {name for name, each in self._parameters.items() if each.default is each.empty}
        return sorted((required & SKIPS.keys()) - set(columns))

    def prepare(self) -> None:
        """Makes the class ahead of any time limit. If that fails, each case reports it."""
        with suppress(BaseException):
            self._ready()

    def score(self, case: Case, answer: Answer, call_context: CallContext) -> Score | Skip:
        calls = arguments(self._parameters, case, answer)
        if isinstance(calls, Skip):
            return calls
        try:
            results, error, _ = run_within(
                self.timeout,
                lambda: [self._call(given) for given in calls],
                call_context.check,
                interrupt=True,
            )
        except TimeoutError:
            raise too_slow(self.timeout) from None
        if error is not None:
            raise error
        scores = [result for result in results if isinstance(result, Score)]
        return max(scores, key=lambda score: score.value) if scores else results[0]

    def _call(self, given: dict[str, Any]) -> Score | Skip:
        try:
            returned = self._ready()(**given)
            if inspect.iscoroutine(returned):
                returned = asyncio.run(returned)
            return _result(returned)
        except (TransientError, RunBlocked) as error:
            error.args = (_storable(str(error)),)
            raise
        except CaseFailed as error:
            message, details = f"{self._reference}: {error}", _details(error.details)
            raise UserFault(_storable(message), details) from error
        except BaseException as error:
            message = f"{self._reference} raised {type(error).__name__}: {error}"
            raise UserFault(f"{_storable(message)} ({usercode.place_of(error)})") from error

    def _ready(self) -> Callable[..., Any]:
        """A class may load a model when it is made, so that waits for the first case."""
        with self._lock:
            if self._scorer is None and inspect.isclass(self._code):
                self._scorer = _method(self._code(**self._options))
            elif self._scorer is None:
                self._scorer = partial(_method(self._code), **self._options)
            return self._scorer


def _method(code: Any) -> Callable[..., Any]:
    method: Callable[..., Any] = code.score if callable(getattr(code, "score", None)) else code
    return method


def _scoring_parameters(code: Any) -> Parameters:
    if not inspect.isclass(code):
        if not callable(_method(code)):
            raise InputError("it is neither a function nor a class.")
        return parameters_of(_method(code))
    for name in ("score", "__call__"):
        if any(name in vars(each) for each in code.__mro__):
            parameters = list(parameters_of(getattr(code, name)).items())
            takes_self = inspect.isfunction(inspect.getattr_static(code, name))
            return dict(parameters[1:] if takes_self else parameters)
    raise InputError(f"the class {code.__name__} needs a `score` method.")


def _result(returned: Any) -> Score | Skip:
    if returned is None:
        return Skip("the metric returned None")
    if isinstance(returned, Skip):
        reason, details = excerpt(str(returned.reason)), _details(returned.details)
        return Skip(reason, details, applies=bool(returned.applies))
    score = returned if isinstance(returned, Score) else Score(returned)
    if len(score.parts) > _MOST_PARTS:
        raise CaseFailed(f"a score may have at most {_MOST_PARTS} parts.")
    parts = {safe_name(name): _share(value, f"part {name}") for name, value in score.parts.items()}
    return Score(_share(score.value, "the score"), _details(score.details), parts)


def _share(value: Any, what: str) -> float:
    number = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(number, Real | Decimal) or not 0 <= float(number) <= 1:
        raise CaseFailed(f"{what} must be a bool or a number from 0 to 1, not {repr(value)[:80]}.")
    return float(number)


def _details(details: Any) -> dict[str, Any]:
    try:
        text = to_json(dict(details))
    except (TypeError, ValueError, RecursionError) as error:
        raise CaseFailed(f"details must be a dict of plain JSON values ({error}).") from None
    if len(text) > _MOST_DETAIL_CHARACTERS:
        raise CaseFailed(f"details may hold at most {_MOST_DETAIL_CHARACTERS:,} characters.")
    copied: dict[str, Any] = json.loads(text)
    return copied


def _storable(message: str) -> str:
    return excerpt(message, secrets_in_environment())
