"""promptfoo's tests and results."""

import re
from collections.abc import Mapping
from typing import Any

from evalq_core.cases.values import as_text

EXPECTED = "__expected"
NUMBERED = re.compile(r"__expected\d+")
_ASSERTION = re.compile(r"([a-z][a-z-]*)(?:\([\d.]+\))?:\s*(.*)|(?:is|contains)-[a-z]+", re.DOTALL)
_ASSERTIONS_OF_AN_ANSWER = ("equals", "similar", "contains", "icontains", "factuality")


def names_an_answer(cell: Any) -> bool:
    assertion = _ASSERTION.fullmatch(as_text(cell))
    return assertion is None or assertion[1] in _ASSERTIONS_OF_AN_ANSWER


def asserted(cell: Any) -> Any:
    assertion = _ASSERTION.fullmatch(as_text(cell))
    return assertion[2] if assertion else cell


def asserted_answers(metadata: Mapping[str, Any]) -> list[Any]:
    """The answer that each of `assert` and `__expectedN` names, or None where it names none."""
    answers = [
        asserted(cell) if names_an_answer(cell) else None
        for column, cell in metadata.items()
        if NUMBERED.fullmatch(column)
    ]
    listed = metadata.get("assert")
    for assertion in listed if isinstance(listed, list) else ():
        if isinstance(assertion, dict):
            value = assertion.get("value")
            # A template, a file or a transform is worked out by promptfoo alone.
            is_plain = "transform" not in assertion and not re.search("{{|^file://", str(value))
            is_answer = is_plain and assertion.get("type") in _ASSERTIONS_OF_AN_ANSWER
            answers.append(value if is_answer else None)
    return answers


def result_rows(document: Mapping[Any, Any]) -> list[Any] | None:
    """The results in the JSON file that `promptfoo eval --output` writes."""
    summary = document.get("results")
    rows = summary.get("results") if isinstance(summary, Mapping) else None
    return rows if isinstance(rows, list) else None


def result_cells(cells: Mapping[str, Any]) -> dict[str, Any] | None:
    """A result as a test with its recorded output. Its own id changes with each evaluation."""
    test = cells.get("testCase")
    if not isinstance(test, Mapping) or "promptIdx" not in cells:
        return None

    def under(column: str, key: str) -> Any:
        return cells[column].get(key) if isinstance(cells.get(column), Mapping) else None

    return {
        "vars": cells.get("vars") or test.get("vars"),
        "assert": test.get("assert"),
        "metadata": test.get("metadata"),
        "output": under("response", "output"),
        "provider": under("provider", "label") or under("provider", "id"),
        "prompt": under("prompt", "label"),
    }
