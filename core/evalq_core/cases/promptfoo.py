"""promptfoo's tests and results."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from evalq_core.cases.limits import MAX_DOCUMENT_BYTES
from evalq_core.cases.source import Source, quoted
from evalq_core.cases.values import as_text

EXPECTED = "__expected"
# Apart from `assert`, since what every answer must hold is no case's expected answer.
DEFAULT_ASSERT = "defaultTest.assert"
ONLY_A_CHECK = "is kept as metadata only, unless `checks` is among the metrics."
NUMBERED = re.compile(r"__expected\d+")
_ASSERTION = re.compile(r"([a-z][a-z-]*)(?:\([\d.]+\))?:\s*(.*)|(?:is|contains)-[a-z]+", re.DOTALL)
_ASSERTIONS_OF_AN_ANSWER = ("equals", "similar", "contains", "icontains", "factuality")
_DEFAULTS = {"vars": dict, "metadata": dict, "assert": list}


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
    return answers + [None] * (DEFAULT_ASSERT in metadata)


def with_defaults(tests: list[Any], default: Any, source: Source) -> Iterator[Any]:
    """The tests, with what `defaultTest` gives to each. A test's own values win."""
    if not isinstance(default, dict):
        source.warn("`defaultTest` is not read, since it is not written out in this file.")
        default = {}
    default = {key: value for key, value in default.items() if value and key != "description"}
    for key, value in list(default.items()):
        if key not in _DEFAULTS:
            source.warn(f"{quoted(key)} in `defaultTest` is not read.")
        elif not isinstance(value, _DEFAULTS[key]):
            kind = "a list" if _DEFAULTS[key] is list else "an object"
            source.warn(f"`defaultTest.{key}` is not read, since it is not written out as {kind}.")
            del default[key]
        else:
            source.readings["`defaultTest` is applied to each test"] = None
    if len(str(default)) * len(tests) > MAX_DOCUMENT_BYTES:
        raise source.error("`defaultTest` is too large to copy into every test. Shorten it.")
    return (_with_default(test, default) if isinstance(test, dict) else test for test in tests)


def _with_default(test: dict[Any, Any], default: dict[str, Any]) -> dict[Any, Any]:
    cells = dict(test)
    for key in ("vars", "metadata"):
        if key in default and isinstance(own := test.get(key) or {}, dict):
            cells[key] = default[key] | own
    options = test.get("options")
    exempt = options.get("disableDefaultAsserts") if isinstance(options, dict) else None
    if "assert" in default and str(exempt).lower() != "true":  # YAML's values stay text.
        cells[DEFAULT_ASSERT] = default["assert"]
    return cells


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
