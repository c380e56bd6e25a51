"""The `columns` setting, which fills fields from columns or JMESPath expressions."""

import re
from collections.abc import Mapping
from typing import Any

from evalq_core.cases.agent_columns import AGENT_NAMES
from evalq_core.cases.columns import NAMES, plain_name
from evalq_core.cases.list_cells import parse_structure
from evalq_core.cases.source import BadValue, Source, quoted
from evalq_core.errors import InputError

METADATA = "metadata."
_SHOWN_COLUMNS = 20
_NAME_IN_EXPRESSION = re.compile(r'"([^"]+)"|(\w+)')


def parse_column_options(options: list[str] | None) -> dict[str, str]:
    """The mapping that `--column FIELD=NAME` options spell."""
    mapping: dict[str, str] = {}
    for option in options or ():
        field, _, name = (part.strip() for part in option.partition("="))
        if not name or field in mapping:
            raise InputError(
                f"--column {quoted(option)}: write FIELD=NAME, once for each field, as in "
                '--column expected="Best Answer".'
            )
        mapping[field] = name
    return mapping


class ColumnMapping:
    """The fields that the user mapped. It remembers which of them any row has filled."""

    def __init__(self, columns: Mapping[str, str]) -> None:
        known = [*NAMES, "choices", *AGENT_NAMES]
        for field in columns:
            if field not in known and not field.startswith(METADATA):
                raise InputError(
                    f"columns: {quoted(field)} is not a field. The field comes first, and is one "
                    f"of {', '.join(known)} or metadata.NAME."
                )
        self.columns = columns
        self._found: set[str] = set()
        self._seen: dict[str, None] = {}

    @property
    def header_names(self) -> frozenset[str]:
        """The plain names by which a table's header is known."""
        written = self.columns.values()
        parts = (a or b for name in written for a, b in _NAME_IN_EXPRESSION.findall(name))
        return frozenset(map(plain_name, (*written, *parts))) - {""}

    def pick(self, cells: Mapping[str, Any]) -> dict[str, tuple[str, Any]]:
        """Each mapped field's column or expression, and its value in this row."""
        picked = {}
        if len(self._seen) < _SHOWN_COLUMNS:
            self._seen |= dict.fromkeys(cells)
        for field, name in self.columns.items():
            alike = (column for column in cells if plain_name(column) == plain_name(name))
            column = name if name in cells else next(alike, None)
            value = _search(name, cells) if column is None else cells[column]
            if value is not None:
                self._found.add(field)
            picked[field] = (column or name, value)
        return picked

    def require_found(self, source: Source) -> None:
        """Refuses a name that found nothing in any row, since it is probably misspelt."""
        for field, name in self.columns.items():
            if self._seen and field not in self._found:
                found = ", ".join(map(quoted, list(self._seen)[:_SHOWN_COLUMNS]))
                raise source.error(
                    f"no row has {quoted(name)}, which is to give the {field}. Name one of the "
                    f"columns ({found}), or a JMESPath into one, such as inputs.question."
                )


def _search(expression: str, cells: Mapping[str, Any]) -> Any:
    import jmespath

    try:
        compiled = jmespath.compile(expression)
    except (ValueError, RecursionError):
        return None  # It is a column's name, then, which this row lacks.
    try:
        found = compiled.search(cells)
        if found is not None:
            return found
        # A table spells its objects and lists as text.
        return compiled.search(
            {name: _unspelt(cell) if name in expression else cell for name, cell in cells.items()}
        )
    except (ValueError, TypeError, RecursionError) as error:
        raise BadValue(f"{quoted(expression)} fails on this row: {str(error)[:200]}") from None


def _unspelt(cell: Any) -> Any:
    return (parse_structure(cell) or cell) if isinstance(cell, str) else cell
