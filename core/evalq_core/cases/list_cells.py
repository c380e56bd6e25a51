"""Lists that a table spells out in one cell: as JSON, or as Python or numpy print them."""

import json
import re
from contextlib import suppress
from typing import Any

from evalq_core.cases.source import BadValue
from evalq_core.cases.values import plain

_ARRAY = re.compile(r"array\((\[.*\])(?:,\s*dtype=[^()]*)?\)", re.DOTALL)
_STRING = r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\""""
_TOKEN = re.compile(
    rf"\s*+(?:(?P<string>{_STRING})|np\.str_\((?P<numpy>{_STRING})\)"
    r"|(?P<other>\.\.\.|[][{}:,]|None|True|False|nan|-?\d[\d.e+-]*+))",
    re.DOTALL,
)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4}|.)", re.DOTALL)
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", "'": "'", '"': '"'}
_CONSTANTS = {"None": "null", "nan": "null", "True": "true", "False": "false"}


def parse_list(cell: str) -> list[Any] | None:
    """The list of texts or objects that the whole cell spells, or None when it is other text."""
    text = cell.strip()
    if text == "System.Object[]":
        raise BadValue("PowerShell wrote System.Object[] in place of a list. Use ConvertTo-Json.")
    if array := _ARRAY.fullmatch(text):
        text = array[1]
    if not (text.startswith("[") and text.endswith("]")):
        return None
    items = _load(text)
    if items is None:
        items = _load(_python_to_json(text))
    if items and not any(isinstance(item, str | dict) for item in items):
        return None
    return items


def parse_structure(cell: str) -> Any:
    """The object, or the list of any values, that the whole cell spells. None for other text."""
    text = cell.strip()
    if not text.startswith(("{", "[")) or not text.endswith(("}", "]")):
        return None
    found = _load(text)
    with suppress(BadValue):
        return plain(_load(_python_to_json(text)) if found is None else found)
    return None


def _load(text: str) -> list[Any] | None:
    try:
        items: list[Any] = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
    return items


def _python_to_json(text: str) -> str:
    """Translates token by token, so nothing is evaluated. Empty when the text is no literal."""
    parts: list[str] = []
    position = 0
    while position < len(text):
        token = _TOKEN.match(text, position)
        if token is None:
            return ""
        position = token.end()
        if literal := token["string"] or token["numpy"]:
            part = json.dumps(_ESCAPE.sub(_unescape, literal[1:-1]))
        else:
            part = _CONSTANTS.get(token["other"], token["other"])
        # numpy puts no commas between items.
        if parts and parts[-1][-1] in '"}' and part[0] in '"{':
            parts.append(",")
        parts.append(part)
    if "..." in parts and any(part[0] == '"' for part in parts):
        raise BadValue("numpy cut this list short with '...'. Save the dataset as JSON Lines.")
    return " ".join(parts)


def _unescape(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, escape[0])
