"""How an answer is kept in the columns of its task's row."""

from collections.abc import Sequence
from typing import Any

from evalq_core.cases.answers import leave_out_reasoning
from evalq_core.cases.case import Answer, Case, Timing

ANSWER_COLUMNS = ("output", "context", "latency", "cut_off", "unmetered", "first_token")


def answer_values(answer: Answer | None) -> tuple[Any, ...]:
    """The values of ANSWER_COLUMNS. The text is stored raw, with any reasoning."""
    if answer is None:
        return None, None, None, False, False, None
    text = answer.raw or answer.text
    return (
        text,
        answer.context,
        answer.latency,
        answer.cut_off,
        not answer.metered,
        answer.first_token,
    )


def answer_from(values: Sequence[Any], case: Case) -> Answer | None:
    """The answer that ANSWER_COLUMNS hold, with the case's context if the target gave none."""
    text, context, latency, cut_off, unmetered, first_token = values
    if text is None:
        return None
    context = case.context if context is None else context
    timing = None if latency is None else Timing(latency, first_token)
    answer = Answer(text, context, timing=timing, cut_off=cut_off, metered=not unmetered)
    return leave_out_reasoning(answer)
