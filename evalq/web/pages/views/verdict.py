"""How a gate's result is put to a reader."""

from evalq_core.analysis.gate.result import Check, GateResult

# These checks' values are changes from the baseline.
_CHANGES = ("drop", "max_drop", "target_failures", "first_attempt_failures", "skipped")


def had_nothing_to_test(gate: GateResult) -> bool:
    """Whether it is incomplete only for want of a baseline or an absolute rule."""
    only_check = [(check.rule, check.metric) for check in gate.checks] == [("tested", None)]
    return only_check and bool(gate.run.scorers)


def worst_reasons(gate: GateResult) -> list[str]:
    """The reasons for a verdict, with the check that missed by most first."""
    misses = {check.reason: _miss(check) for check in gate.checks if check.verdict == "fail"}
    return sorted(gate.reasons, key=lambda reason: -misses.get(reason, 0))


def _miss(check: Check) -> float:
    """How far a failed check missed, from 0 to 1. Seconds and dollars count as a share."""
    value, limit = check.value, check.limit
    if value is None:
        return 1.0
    if check.rule in _CHANGES or limit is None:
        return abs(value)
    return abs(value - limit) / (value if check.metric is None and value else 1)
