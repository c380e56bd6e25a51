"""The dataset's columns that a metric reads, beside the question and the answer."""

from collections.abc import Collection

from evalq_core.metrics.placeholders import columns_in
from evalq_core.metrics.text.retrieval import RetrievalOptions
from evalq_core.spec.metric import MetricSpec

_FIELDS = {
    "relevance": "context",
    "faithfulness": "context",
    "context_relevance": "context",
    "checks": "context",
    "goal_reached": "goal",
}
# These differ in any two recordings, as the answers do.
_OF_THE_ANSWER = {"latency_seconds", "cost_usd"}


def columns_read(spec: MetricSpec, metadata_columns: Collection[str]) -> set[str]:
    """From the spec alone, since a stored run's code may be gone. A user's code may read any."""
    if spec.is_custom:
        return {"context", "goal", *metadata_columns} - _OF_THE_ANSWER
    read = set(columns_in(spec.options))
    if spec.kind in _FIELDS:
        read.add(_FIELDS[spec.kind])
    elif spec.kind == "rubric" and "context" in spec.options.get("show", ()):
        read.add("context")
    elif spec.kind.startswith("retrieval_"):
        options = RetrievalOptions.model_construct(**spec.options)
        read |= {"context", options.column_among(metadata_columns) or "context"}
    return read
