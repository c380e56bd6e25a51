"""Benchmarks for LLM applications, run on a task queue.

Each name is imported when it is first used, so that the command starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evalq.api.benchmark import Benchmark
    from evalq.api.one_off import (
        Measurement,
        detect_hallucinations,
        score_relevance,
        semantic_similarity,
    )
    from evalq_core.analysis.comparison_result import Comparison
    from evalq_core.analysis.gate.result import GateResult
    from evalq_core.cases.case import Answer, Case
    from evalq_core.errors import (
        CaseFailed,
        EvalqError,
        InputError,
        NotFound,
        PassingFailure,
        RunBlocked,
        TransientError,
        Unavailable,
    )
    from evalq_core.metrics.base import Score, Skip
    from evalq_core.metrics.embedding.cosine import cosine_similarity
    from evalq_core.record import RunRecord

_HOMES = {
    "evalq.api.benchmark": ("Benchmark",),
    "evalq.api.one_off": (
        "Measurement",
        "detect_hallucinations",
        "score_relevance",
        "semantic_similarity",
    ),
    "evalq_core.analysis.comparison_result": ("Comparison",),
    "evalq_core.analysis.gate.result": ("GateResult",),
    "evalq_core.cases.case": ("Answer", "Case"),
    "evalq_core.errors": (
        "CaseFailed",
        "EvalqError",
        "InputError",
        "NotFound",
        "PassingFailure",
        "TransientError",
        "RunBlocked",
        "Unavailable",
    ),
    "evalq_core.metrics.base": ("Score", "Skip"),
    "evalq_core.metrics.embedding.cosine": ("cosine_similarity",),
    "evalq_core.record": ("RunRecord",),
}

__all__ = [
    "Answer",
    "Benchmark",
    "Case",
    "CaseFailed",
    "Comparison",
    "EvalqError",
    "GateResult",
    "InputError",
    "Measurement",
    "NotFound",
    "PassingFailure",
    "RunBlocked",
    "RunRecord",
    "Score",
    "Skip",
    "TransientError",
    "Unavailable",
    "cosine_similarity",
    "detect_hallucinations",
    "score_relevance",
    "semantic_similarity",
]

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name):
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(home), name)
        raise AttributeError(f"module 'evalq' has no attribute {name!r}")

    def __dir__():
        return __all__
