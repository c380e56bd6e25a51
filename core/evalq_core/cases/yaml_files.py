"""YAML datasets, such as promptfoo's tests."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from evalq_core.cases.encoding import read_lines
from evalq_core.cases.limits import TOO_DEEP
from evalq_core.cases.objects import read_objects
from evalq_core.cases.promptfoo import with_defaults
from evalq_core.cases.source import Row, Source, quoted

# The parser is slow, and holds the whole document.
MAX_YAML_BYTES = 5_000_000
_READ = ("tests", "defaultTest", "description")


class _Loader(yaml.SafeLoader):
    """Keeps every value but null as it was typed, so that `no` and `007` stay text."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [entry for entry in entries if entry[0].endswith(":null")]
        for first, entries in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        # A few aliases can stand for more data than memory holds.
        if isinstance(event, yaml.AliasEvent) or event.tag is not None:
            problem = "aliases and tags are not read; write the value out"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            problem = "a key is given twice; remove one"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return mapping


def read_yaml_cases(path: Path, encoding: str, source: Source) -> Iterator[Row]:
    if path.stat().st_size > MAX_YAML_BYTES:
        limit = MAX_YAML_BYTES // 10**6
        raise source.error(f"a YAML dataset may be {limit} MB at most. Save it as JSON Lines.")
    try:
        document = yaml.load("".join(read_lines(path, encoding, source)), _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise source.error(f"this YAML cannot be read ({error.problem}).", f"line {line}") from None
    except yaml.YAMLError:
        raise source.error("this YAML holds a control character. Remove it.") from None
    except RecursionError:
        raise source.error(TOO_DEEP) from None
    if isinstance(document, dict) and "tests" in document:
        if others := [key for key in document if key not in _READ]:
            unused = ", ".join(quoted(str(key)) for key in others[:8])
            source.warn(f"only `tests` and `defaultTest` are read, and not {unused}.")
        default, document = document.get("defaultTest"), document["tests"]
        if default and isinstance(document, list):
            document = with_defaults(document, default, source)
    return read_objects(document, source)
