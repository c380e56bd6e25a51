"""What a user's metric asks for, read from its parameters' names and annotations."""

import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from inspect import Parameter
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from evalq_core.cases.case import Answer, Case
from evalq_core.cases.transcript import as_messages
from evalq_core.errors import InputError
from evalq_core.metrics.base import NO_CONTEXT, NO_EXPECTED, NO_INPUT, Skip
from evalq_core.metrics.expected import acceptable
from evalq_core.metrics.judged.quoting import joined
from evalq_core.metrics.options import unknown_option

PROVIDED = ("output", "expected", "input", "context", "metadata", "case", "answer")
# Unlike those, each of these may be an option, which then wins.
TRANSCRIPT = ("messages", "tool_calls", "documents")
SKIPS = {"expected": NO_EXPECTED, "input": NO_INPUT, "context": NO_CONTEXT}

_A_LIST = re.compile(r"(?:Optional\[)?(?:[\w.]+\.)?(?:list|List|Sequence|Iterable|Collection)\b")
_A_TEXT = re.compile(r"str|str \| None|Optional\[str\]")

Parameters = dict[str, Parameter]


def parameters_of(code: Callable[..., Any]) -> Parameters:
    try:
        signature = inspect.signature(code)
    except (TypeError, ValueError):
        raise InputError("its parameters cannot be read. Wrap it in a plain function.") from None
    # An annotation may name a type that is only imported for a type checker.
    with suppress(Exception):
        signature = inspect.signature(code, eval_str=True)
    return dict(signature.parameters)


def checked_options(
    parameters: Parameters, options: Mapping[str, Any], provided: tuple[str, ...]
) -> dict[str, Any]:
    """The options, converted to their annotated types. Refuses a call that could never work."""
    named = {name: each for name, each in parameters.items() if _is_named(each)}
    settable = [name for name in named if name not in provided]
    takes_any = any(each.kind is Parameter.VAR_KEYWORD for each in parameters.values())
    for option in options:
        if option in provided or (option not in settable and not takes_any):
            raise InputError(unknown_option(option, [*settable, "timeout"]))
    for name, parameter in named.items():
        if parameter.kind is Parameter.POSITIONAL_ONLY:
            raise InputError(f"its parameter {name!r} is positional-only. Remove the `/`.")
        is_filled = name in options or bool(provided and name in TRANSCRIPT)
        if name in settable and not is_filled and parameter.default is Parameter.empty:
            choices = f", or rename it to one of: {', '.join(provided)}" if provided else ""
            raise InputError(f"nothing fills its parameter {name!r}. Set it as an option{choices}.")
    return {
        name: _converted(value, named[name]) if name in named else value
        for name, value in options.items()
    }


def without_options(parameters: Parameters, options: Mapping[str, Any]) -> Parameters:
    """Less any of TRANSCRIPT that is an option: one that is set, or has a real default."""
    return {
        name: each
        for name, each in parameters.items()
        if name not in TRANSCRIPT
        or (name not in options and (each.default is Parameter.empty or not each.default))
    }


def asks_for_transcript(parameters: Parameters) -> bool:
    if "answer" in parameters and not _A_TEXT.fullmatch(_annotation(parameters["answer"])):
        return True
    return any(name in parameters for name in TRANSCRIPT)


def arguments(parameters: Parameters, case: Case, answer: Answer) -> list[dict[str, Any]] | Skip:
    """One call's arguments, or one call's for each expected answer. All are copies."""
    available: dict[str, Any] = {
        "output": answer.text,
        "expected": acceptable(case) or None,
        "input": case.input,
        "context": answer.context,
        "metadata": case.metadata,
        "case": case,
        "answer": answer,
    }
    for name, skip in SKIPS.items():
        is_required = name in parameters and parameters[name].default is Parameter.empty
        if is_required and available[name] is None:
            return skip
    for name in parameters.keys() & TRANSCRIPT:
        is_required = parameters[name].default is Parameter.empty
        available[name] = _from_transcript(name, case, answer, is_required)
        if is_required and available[name] is None:
            return Skip("no documents with ids")
    given: dict[str, Any] = {
        name: deepcopy(available[name]) for name in parameters if available.get(name) is not None
    }
    if "answer" in given and _A_TEXT.fullmatch(_annotation(parameters["answer"])):
        given["answer"] = answer.text
    if "context" in given and _A_TEXT.fullmatch(_annotation(parameters["context"])):
        given["context"] = joined(given["context"])
    if "expected" in given and not _A_LIST.match(_annotation(parameters["expected"])):
        return [{**given, "expected": text} for text in given["expected"]]
    return [given]


def _from_transcript(name: str, case: Case, answer: Answer, is_required: bool) -> Any:
    """With no transcript, a parameter keeps its default, or gets what the text alone amounts to."""
    if name == "documents":
        found_nothing = is_required and (answer.context == [] or answer.documents is not None)
        return answer.documents or ([] if found_nothing else None)
    if not (answer.messages or is_required):
        return None
    if name == "tool_calls":
        return [call.to_dict() for call in answer.tool_calls]
    reply = {"role": "assistant", "content": answer.text}
    return list(answer.messages) or [*as_messages(case.input), reply]


def _is_named(parameter: Parameter) -> bool:
    return parameter.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def _annotation(parameter: Parameter) -> str:
    written = parameter.annotation
    return written if isinstance(written, str) else inspect.formatannotation(written)


def _converted(value: Any, parameter: Parameter) -> Any:
    if parameter.annotation is Parameter.empty or isinstance(parameter.annotation, str):
        return value
    try:
        return TypeAdapter(parameter.annotation).validate_python(value)
    except ValidationError as error:
        raise InputError(f"{parameter.name}: {error.errors()[0]['msg']}") from None
    except PydanticUserError:
        return value
