"""A run as a pandas DataFrame: one row for each case and repeat."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from evalq_core.errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame

_FIELDS = ("id", "repeat", "input", "context", "expected", "output", "latency", "error")


def data_frame(lines: Iterable[Mapping[str, Any]], metrics: Sequence[str]) -> "DataFrame":
    """Takes exported lines. A skipped or failed score is NaN, and its status says which."""
    try:
        from pandas import DataFrame
    except ImportError:
        raise InputError(
            "A DataFrame needs pandas: pip install pandas. `results()` gives the same as dicts."
        ) from None
    lines = list(lines)
    rarer = dict.fromkeys(key for line in lines for key in line)
    fields = [key for key in dict.fromkeys(_FIELDS) | rarer if key not in ("scores", "metadata")]
    columns = {field: [line.get(field) for line in lines] for field in fields}
    numbers = {"latency": float}
    for metric in metrics:
        stem = f"scores.{metric}" if metric in columns else metric
        scores = [line["scores"].get(metric, {}) for line in lines]
        columns[stem] = [score.get("value") for score in scores]
        numbers[stem] = float
        for part in ("status", "reason", "details"):
            columns[f"{stem}.{part}"] = [score.get(part) for score in scores]
    for name in dict.fromkeys(name for line in lines for name in line["metadata"]):
        heading = name
        while heading in columns:
            heading = f"metadata.{heading}"
        columns[heading] = [line["metadata"].get(name) for line in lines]
    return DataFrame(columns).astype(numbers)
