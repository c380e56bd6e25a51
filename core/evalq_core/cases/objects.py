"""Rows from data in memory: a parsed JSON document, or what Python code hands over."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from evalq_core.cases.columns import field_of
from evalq_core.cases.promptfoo import result_rows, with_defaults
from evalq_core.cases.source import Row, Source, quoted

_WRAPPERS = ("cases", "data", "rows", "tests", "samples", "examples", "goldens", "records", "items")


def read_objects(data: Any, source: Source) -> Iterator[Row]:
    if isinstance(data, Mapping):
        return _numbered(_unpack(data, source), source)
    if hasattr(data, "columns") and hasattr(data, "to_dicts"):
        return _numbered(data.to_dicts(), source)
    if hasattr(data, "columns") and hasattr(data, "to_dict"):
        return _data_frame(data, source)
    if not isinstance(data, Iterable) or isinstance(data, str | bytes):
        raise source.error("a dataset is a list of rows, or an object of columns.")
    return _numbered(data, source)


def as_row(value: Any, place: str, source: Source) -> Row:
    if not isinstance(value, Mapping):
        problem = 'a case is an object such as {"input": "…", "expected": "…"}, and this is not.'
        raise source.error(problem, place)
    return Row(place, value)


def _numbered(rows: Iterable[Any], source: Source) -> Iterator[Row]:
    for number, value in enumerate(rows, 1):
        yield as_row(value, f"row {number}", source)


def _data_frame(frame: Any, source: Source) -> Iterator[Row]:
    if len(set(frame.columns)) < len(frame.columns):
        raise source.error("two columns have the same name. Rename one.")
    if any(getattr(getattr(frame, "index", None), "names", ())):
        frame = frame.reset_index(drop=all(name in frame.columns for name in frame.index.names))
    for row in _numbered(frame.to_dict("records"), source):
        yield row._replace(from_table=True)


def _unpack(data: Mapping[Any, Any], source: Source) -> Iterable[Any]:
    """The rows of an object, in any orientation that pandas writes or under a usual key."""
    if (results := result_rows(data)) is not None:
        return results
    known = [value for key, value in data.items() if field_of(str(key)) not in (None, "id")]
    if known and all(_is_list(value) for value in known):
        return _from_lists(data, source)
    if known and all(isinstance(value, Mapping) for value in data.values()):
        labels = dict.fromkeys(label for column in data.values() for label in column)
        return (
            _labelled(label, {name: column.get(label) for name, column in data.items()})
            for label in labels
        )
    if known:
        return [_single_row(data, source)]
    if _is_list(data.get("columns")) and _is_list(data.get("data")):
        return _from_split(data["columns"], data["data"], source)
    if data.get("defaultTest") and _is_list(data.get("tests")):
        return with_defaults(list(data["tests"]), data["defaultTest"], source)
    for key in _WRAPPERS:
        if _is_list(data.get(key)):
            return _without_index(data[key]) if "schema" in data else list(data[key])
    if all(isinstance(value, Mapping) for value in data.values()):
        return (_labelled(label, row) for label, row in data.items())
    return [data]


def _single_row(data: Mapping[Any, Any], source: Source) -> Mapping[Any, Any]:
    """Refuses what only looks like one case, as it would be scored in place of many."""
    for key, value in data.items():
        first = value[0] if isinstance(value, list) and value else None
        if key in _WRAPPERS and isinstance(first, Mapping):
            raise source.error(f"fields stand beside {quoted(key)}. Move them into each case.")
        if field_of(str(key)) == "input" and isinstance(first, str):
            raise source.error(f"{quoted(key)} is a list, so every other column must be one too.")
    return data


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _from_lists(data: Mapping[Any, Any], source: Source) -> Iterator[dict[Any, Any]]:
    lengths = {name: len(column) if _is_list(column) else 1 for name, column in data.items()}
    if len(set(lengths.values())) > 1 or not all(map(_is_list, data.values())):
        found = ", ".join(f"{quoted(name)} has {n}" for name, n in list(lengths.items())[:12])
        raise source.error(f"every column must be a list of the same length, but {found}.")
    return (dict(zip(data, values, strict=True)) for values in zip(*data.values(), strict=True))


def _from_split(columns: list[Any], rows: list[Any], source: Source) -> Iterator[dict[str, Any]]:
    for number, values in enumerate(rows, 1):
        if not _is_list(values) or len(values) != len(columns):
            raise source.error(f"give a list of {len(columns)} values.", f"row {number}")
        yield dict(zip(map(str, columns), values, strict=True))


def _without_index(rows: list[Any]) -> Iterator[Any]:
    for row in rows:
        if isinstance(row, Mapping) and "index" in row:
            yield _labelled(row["index"], {key: row[key] for key in row if key != "index"})
        else:
            yield row


def _labelled(label: Any, row: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """A row's label is its id, unless it is only a row number or the row has an id of its own."""
    if str(label).isdecimal() or any(field_of(str(key)) == "id" for key in row):
        return row
    return {"id": label, **row}
