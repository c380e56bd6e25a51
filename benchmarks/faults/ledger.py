"""Checks the provider's ledger: what was asked for twice, and what was paid but not recorded."""

import math
from collections import defaultdict
from dataclasses import dataclass

from benchmarks.faults.stage import caller_of
from evalq_core.settings import DEFAULT_CONCURRENCY

# A call is in flight until its reply is stored, which waits for an outage or a frozen lock holder.
_STORING_SECONDS = 40
_ROUNDING = 1e-9


@dataclass
class Audit:
    """`lost_cost` is the most that killed workers can have paid without recording it."""

    calls_repeated: int
    texts_repeated: int
    billed: float
    recorded: float
    lost_cost: float
    problems: list[str]


def audit(ledger, workers, cases, recorded):
    """Requests for embeddings are merged differently each time, so those are counted by text."""
    calls, texts = defaultdict(list), defaultdict(list)
    for entry in ledger:
        if entry.usage["input"] and not entry.inputs:
            calls[entry.digest].append(entry)
        for text in entry.request.inputs:
            texts[text].append(entry)
    problems = [
        f"The provider saw {len(seen)} different {what}, and not {2 * cases}."
        for what, seen in (("calls", calls), ("texts", texts))
        if len(seen) != 2 * cases
    ]
    repeats = [entries for entries in (*calls.values(), *texts.values()) if len(entries) > 1]
    by_host = {worker.host.name: worker for worker in workers}
    problems += _unexcused(repeats, by_host)
    lost = {
        entry.request.number: entry.cost
        for entries in repeats
        for entry in entries
        if by_host[caller_of(entry.request)].was_killed and _was_in_flight(entry, by_host)
    }
    billed, lost_cost = math.fsum(entry.cost for entry in ledger), math.fsum(lost.values())
    if not billed - lost_cost - _ROUNDING <= recorded <= billed + _ROUNDING:
        problems.append(
            f"${recorded:.6f} is recorded, but ${billed:.6f} was billed, "
            f"of which killed workers lost ${lost_cost:.6f} at most."
        )
    extra = (sum(len(entries) - 1 for entries in seen.values()) for seen in (calls, texts))
    return Audit(*extra, billed, recorded, lost_cost, problems)


def _unexcused(repeats, by_host):
    """All but one of the requests for a thing were in flight on a lost worker, within its slots."""
    excused, unexcused = defaultdict(set), []
    for entries in repeats:
        in_flight = [entry for entry in entries if _was_in_flight(entry, by_host)]
        if len(in_flight) < len(entries) - 1:
            unexcused.append([caller_of(entry.request) for entry in entries])
        for entry in in_flight[: len(entries) - 1]:
            excused[caller_of(entry.request)].add(entry.request.number)
    problems = [
        f"{len(requests)} requests of {host} were repeated, which is more than its slots held."
        for host, requests in excused.items()
        if len(requests) > DEFAULT_CONCURRENCY * len(by_host[host].losses)
    ]
    if unexcused:
        problems.append(
            f"{len(unexcused)} calls or texts were repeated though no lost worker had them in "
            f"flight. The first came from {' and '.join(unexcused[0])}."
        )
    return problems


def _was_in_flight(entry, by_host):
    # TCP backs off, so a request sent into a partition can arrive as long again after its end.
    return any(
        loss.start - _STORING_SECONDS <= entry.time <= loss.end + (loss.end - loss.start)
        for loss in by_host[caller_of(entry.request)].losses
    )
