"""Any cell's value as plain JSON, and as text."""

import datetime
import json
import math
from collections.abc import Mapping
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

from evalq_core.cases.limits import MAX_NESTING, TOO_DEEP
from evalq_core.cases.source import BadValue

_canonical = json.JSONEncoder(ensure_ascii=False, sort_keys=True).encode
_LARGEST_EXACT_FLOAT = 2**53


def plain(value: Any, depth: int = 0) -> Any:
    """Plain JSON, in which NaN is None and 2.0 is 2, as pandas turns one into the other."""
    if value is None or type(value) in (str, int, bool):
        return value
    if depth > MAX_NESTING:
        raise BadValue(TOO_DEEP)
    if isinstance(value, float):
        return _number(float(value))
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, Mapping):
        return {str(key): plain(item, depth + 1) for key, item in value.items()}
    return plain(_from_python(value), depth + 1)


def as_text(value: Any) -> str:
    """Text as it is. Other plain values as JSON that is the same whenever they are equal."""
    return value if isinstance(value, str) else _canonical(value)


def _number(value: float) -> float | None:
    if not math.isfinite(value):
        return None
    return int(value) if value.is_integer() and abs(value) <= _LARGEST_EXACT_FLOAT else value


def _from_python(value: Any) -> Any:
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, str | Decimal | UUID | PurePath | datetime.timedelta):
        return str(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "model_dump"):
        return value.model_dump()
    raise BadValue(
        f"a {type(value).__name__} cannot be stored. Give text, numbers, lists or dicts."
    )
