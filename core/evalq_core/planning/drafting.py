"""Plans a run in which a model writes cases from documents."""

import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from math import ceil
from pathlib import Path
from typing import TypeVar

from evalq_core.cases.case import Case
from evalq_core.errors import InputError
from evalq_core.jsontext import digest
from evalq_core.loading.overrides import Overrides
from evalq_core.metrics.nli.sentences import sentence_spans
from evalq_core.planning.derived import described, plan_derived
from evalq_core.planning.documents import passages_of, read_documents
from evalq_core.planning.plan import Plan
from evalq_core.spec.benchmark import BenchmarkSpec
from evalq_core.spec.derived import DRAFT
from evalq_core.store.creation import new_id

# Asked for beyond the count, to take the place of cases that are dropped.
_SPARE = 0.2
_UNANSWERABLE_EVERY = 7
_FIRST_UNANSWERABLE = 3
_SHORTEST_FOCUS = 20

Item = TypeVar("Item")


def plan_draft(
    paths: Sequence[Path], count: int, output: Path, overrides: Overrides, encoding: str | None
) -> Plan:
    """The model that writes is the `judge` of the overrides."""
    if output.suffix.lower() != ".jsonl":
        raise InputError(f"Give --output a file that ends in .jsonl, not {output}.")
    if output.exists() or output.is_symlink():
        raise InputError(f"{output} exists already, and is left as it is. Name a new file.")
    if not output.parent.is_dir():
        raise InputError(f"{output} cannot be written: there is no folder {output.parent}.")
    documents = read_documents(paths, encoding)
    cases = list(islice(_requests(documents.texts), count + ceil(count * _SPARE)))
    notes = documents.notes
    if len(cases) < count:
        notes.append(f"The documents have text for only {len(cases):,} of {count:,} cases.")
    options = {"count": count, "output": str(output.absolute())}
    spec = BenchmarkSpec(name=output.stem)
    plan = plan_derived(DRAFT, [new_id()], spec, overrides, options, cases)
    return described(plan, plan.runs[0].config.judge.model, notes)


def _requests(texts: Mapping[str, str]) -> Iterator[Case]:
    """The same documents give the same order, so a larger count finds the first ones cached."""
    for at, (document, passage, focus) in enumerate(_sources(texts)):
        answerable = at % _UNANSWERABLE_EVERY != _FIRST_UNANSWERABLE
        about = {"document": document, "answerable": answerable}
        yield Case(
            id=f"draft-{at + 1}",
            output=passage,
            metadata=about | ({"focus": focus} if focus else {}),
        )


def _sources(texts: Mapping[str, str]) -> Iterator[tuple[str, str, str | None]]:
    """The documents take turns. Once every passage is used, so do those passages' sentences."""
    names = sorted(texts, key=digest)
    passages = [_shuffled_passages(name, texts[name]) for name in names]
    used = []
    for name, passage in _in_turns(passages):
        used.append(_sentences(name, passage))
        yield name, passage, None
    yield from _in_turns(used)


def _shuffled_passages(name: str, text: str) -> Iterator[tuple[str, str]]:
    passages = list(dict.fromkeys(passages_of(text)))
    random.Random(0).shuffle(passages)
    yield from ((name, passage) for passage in passages)


def _sentences(name: str, passage: str) -> Iterator[tuple[str, str, str]]:
    # From the end, since the question with no focus tends to be about the start.
    for start, end in reversed(list(sentence_spans(passage))):
        if end - start >= _SHORTEST_FOCUS:
            yield name, passage, passage[start:end]


def _in_turns(iterators: list[Iterator[Item]]) -> Iterator[Item]:
    while iterators:
        going = []
        for iterator in iterators:
            if (item := next(iterator, None)) is not None:
                going.append(iterator)
                yield item
        iterators = going
