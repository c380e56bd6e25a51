"""The columns in which a case carries its own checks."""

from collections.abc import Mapping
from typing import Any

from evalq_core.cases import promptfoo
from evalq_core.cases.columns import plain_name
from evalq_core.jsontext import digest


def holds_checks(column: str) -> bool:
    is_promptfoos = column.startswith(promptfoo.EXPECTED) or column == promptfoo.DEFAULT_ASSERT
    return is_promptfoos or plain_name(column) in ("checks", "assert")


def checks_hash(metadata: Mapping[str, Any]) -> str:
    """A hash of a case's checks, as they are written."""
    return digest({column: cell for column, cell in metadata.items() if holds_checks(column)})
