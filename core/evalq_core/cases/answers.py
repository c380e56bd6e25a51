"""The one parser of answers: from a recorded row, a model, a URL or a function."""

from dataclasses import replace
from typing import Any

from evalq_core.cases.case import Answer, Case, Timing
from evalq_core.cases.documents import identified_documents, listed, parse_document
from evalq_core.cases.reasoning import NO_ANSWER, without_reasoning
from evalq_core.errors import CaseFailed, UserFault


def parse_answer(
    output: Any,
    context: Any = None,
    *,
    timing: Timing | None = None,
    cut_off: bool = False,
    metered: bool = True,
) -> Answer:
    """Makes an answer of the values that were given. Raises CaseFailed if they are not one."""
    if not isinstance(output, str):
        found = "nothing" if output is None else f"a value of type {type(output).__name__}"
        raise UserFault(f"The target's answer must be text, but it returned {found}.")
    answer = leave_out_reasoning(
        Answer(
            output,
            _passages(context),
            documents=identified_documents(context),
            timing=timing,
            cut_off=cut_off,
            metered=metered,
        )
    )
    if answer.is_only_reasoning:
        if cut_off:
            fault = f"{NO_ANSWER} The model ran out of tokens. Raise max_output_tokens."
            raise UserFault(fault, {"raw_output": output})
        raise CaseFailed(NO_ANSWER, {"raw_output": output})
    return answer


def recorded_answer(case: Case) -> Answer | None:
    """The answer that the dataset holds for a case, if it holds one."""
    return None if case.output is None else leave_out_reasoning(Answer(case.output, case.context))


def leave_out_reasoning(answer: Answer) -> Answer:
    """The answer with any reasoning taken out of `text`, and the whole kept in `raw`."""
    text = without_reasoning(answer.text)
    return answer if text == answer.text else replace(answer, text=text, raw=answer.text)


def _passages(context: Any) -> list[str] | None:
    if context is None:
        return None
    passages = list(map(_passage, listed(context)))
    if not any(passages) and identified_documents(context):
        return None  # Ids alone do not say that retrieval found nothing.
    return [passage for passage in passages if passage.strip()]


def _passage(item: Any) -> str:
    if (document := parse_document(item)) is not None:
        return document["text"]
    raise UserFault(
        "The target's context must be text or a list of passages, but it holds a value of type "
        f"{type(item).__name__}."
    )
