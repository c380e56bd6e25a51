"""JSON Lines and JSON. People give either name to either, so the content decides."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from evalq_core.cases.encoding import ENCODING_FIX, read_lines
from evalq_core.cases.limits import MAX_DOCUMENT_BYTES, TOO_DEEP
from evalq_core.cases.objects import as_row, read_objects
from evalq_core.cases.source import BadValue, Row, Source, quoted

_SPACE = re.compile(r"[\s\ufeff]*")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise BadValue(f"the key {quoted(key)} is given twice in one object. Remove one.")
    return members


_decoder = json.JSONDecoder(object_pairs_hook=_object, strict=False)


def read_json(path: Path, encoding: str, start: str, source: Source) -> Iterator[Row]:
    """The rows of a JSON or JSON Lines file, whose text begins with `start`."""
    if start.startswith("{") and _is_one_object_a_line(path, encoding, source):
        return _json_lines(read_lines(path, encoding, source), source)
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        limit = MAX_DOCUMENT_BYTES // 10**6
        raise source.error(f"a JSON file may be {limit} MB at most. Save it as JSON Lines.")
    try:
        text = path.read_text(encoding)
    except UnicodeError:
        raise source.error(f"the text is not valid {encoding}. {ENCODING_FIX}") from None
    documents = list(_values(text, 1, source))
    if len(documents) == 1:
        return read_objects(documents[0][1], source)
    return (as_row(value, f"line {line}", source) for line, value in documents)


def _is_one_object_a_line(path: Path, encoding: str, source: Source) -> bool:
    lines = (line.strip() for line in read_lines(path, encoding, source) if line.strip())
    first = list(islice(lines, 2))
    if len(first) == 1:
        return path.suffix.lower() != ".json"
    return first[0].endswith("}") and first[1].startswith("{")


def _json_lines(lines: Iterator[str], source: Source) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        for _, value in _values(line.rstrip(), number, source):
            yield as_row(value, f"line {number}", source)


def _values(text: str, line: int, source: Source) -> Iterator[tuple[int, Any]]:
    """Each value in the text, with the line that it starts on. `line` is the text's first."""
    first_line = line
    start = end = 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line += text.count("\n", start, space.end())
        start = space.end()
        try:
            value, end = _decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            place = f"line {first_line + error.lineno - 1}, character {error.colno}"
            raise source.error(f"this is not valid JSON. {_cause(error)}", place) from None
        except RecursionError:
            raise source.error(TOO_DEEP, f"line {line}") from None
        except BadValue as error:
            raise source.error(str(error), f"line {line}") from None
        except ValueError:
            problem = "a number has too many digits. Put quotes around it."
            raise source.error(problem, f"line {line}") from None
        yield line, value


def _cause(error: json.JSONDecodeError) -> str:
    before = error.doc[max(0, error.pos - 200) : error.pos].rstrip()
    after = error.doc[error.pos : error.pos + 200]
    if after.startswith(("//", "#", "/*")):
        return "Remove the comment."
    if re.search(r",\s*[]}]$", before + after[:1]) or re.match(r",\s*([]}]|$)", after):
        return "Remove the comma after the last item."
    if after.startswith(("'", "“", "None", "True", "False")):
        return "Write straight double quotes, null, true and false, as json.dumps does."
    if not after or error.msg.startswith("Unterminated"):
        return "It ends too soon: the file may have been cut short."
    return f"{error.msg}: check its quotes, commas and brackets."
