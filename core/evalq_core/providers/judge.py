"""A language model that answers in JSON under a schema. Its verdicts are cached."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from evalq_core.errors import CaseFailed, InputError
from evalq_core.jsontext import digest, to_json
from evalq_core.providers.call_context import CallContext
from evalq_core.providers.completion import Completion, complete, notes_on
from evalq_core.providers.dialect import Dialect, Quirk, Quirks, dialect_of
from evalq_core.providers.endpoint import OPENAI_URL, base_url_of, endpoint_of
from evalq_core.providers.prices import listing
from evalq_core.providers.prompt import RESPONSES, Prompt, path_for
from evalq_core.providers.replies import reached_limit
from evalq_core.providers.scrub import scrub
from evalq_core.providers.verdict import Unusable, read_verdict
from evalq_core.spec.model import ModelSpec

MAX_ASKS = 3
DEFAULT_CONTEXT_TOKENS = 8192
_OLLAMA_PORT, _OLLAMA_CONTEXT_TOKENS = 11434, 4096
_LONGEST_WAIT_FOR_SCOUT = 30.0
_NO_QUIRKS: Quirks = frozenset()


@dataclass(frozen=True, slots=True)
class Question:
    """`instructions` are ours and `content` holds the users' text. `schema` is a strict one."""

    name: str
    instructions: str
    content: str
    schema: dict[str, Any]


class Judge:
    def __init__(self, spec: ModelSpec) -> None:
        if spec.is_local:
            raise InputError(
                f"{spec.model} cannot be the judge: local/ models embed and classify only. Serve a "
                "model with Ollama or llama.cpp, and give its `base_url`."
            )
        self.spec = spec

    @cached_property
    def context_tokens(self) -> int:
        """How many tokens the model can take, its reply included."""
        if self.spec.context_tokens is not None:
            return self.spec.context_tokens
        if urlsplit(base_url_of(self.spec)).netloc.endswith(f":{_OLLAMA_PORT}"):
            return _OLLAMA_CONTEXT_TOKENS
        model = listing(self.spec)
        return (model.context_window if model else None) or DEFAULT_CONTEXT_TOKENS

    def ask(
        self, question: Question, call_context: CallContext, *, sample: int = 0
    ) -> dict[str, Any]:
        """A verdict that is valid under the question's schema. Each `sample` is a new opinion."""
        base_url = base_url_of(self.spec)
        key = self._cache_key(base_url, question, sample)
        if cached := call_context.recall([key]).get(key):
            entry = json.loads(cached)
            for note in entry["notes"]:
                call_context.note(note)
            verdict: dict[str, Any] = entry["verdict"]
            return verdict
        dialect = dialect_of(base_url, self.spec.model)
        with self._behind_a_scout(dialect, call_context):
            return self._ask_until_usable(question, sample, key, dialect, call_context)

    def _ask_until_usable(
        self, question: Question, sample: int, key: str, dialect: Dialect, call_context: CallContext
    ) -> dict[str, Any]:
        trying, problem = _NO_QUIRKS, None
        for _ in range(MAX_ASKS):
            prompt = self._prompt(question, sample, problem)
            try:
                with complete(self.spec, prompt, call_context, trying) as reply:
                    verdict = _verdict_in(reply, question, self.spec)
                    notes = self._learn(dialect, reply, trying, call_context)
                    call_context.remember(
                        key, to_json({"verdict": verdict, "notes": notes}).encode()
                    )
                    return verdict
            except Unusable as unusable:
                problem = str(unusable)
                trying = self._remedy(dialect, reply, trying)
        raw = reply.output.text or reply.output.refusal or json.dumps(reply.body)
        raise CaseFailed(
            f"The judge {self.spec.model} gave no usable verdict in {MAX_ASKS} tries: {problem}.",
            {"raw_reply": scrub(raw, endpoint_of(self.spec).secrets)},
        )

    def _prompt(self, question: Question, sample: int, problem: str | None) -> Prompt:
        instructions = question.instructions
        if problem is not None:  # At temperature 0 the same words would get the same reply.
            instructions += f"\n\nAn earlier reply could not be used, because {problem}."
        temperature = self.spec.temperature
        if temperature is None and sample == 0:
            temperature = 0
        name = re.sub(r"[^A-Za-z0-9_-]", "_", question.name)[:64]
        return Prompt(
            instructions,
            [{"role": "user", "content": question.content}],
            temperature,
            question.schema,
            name,
        )

    def _remedy(self, dialect: Dialect, reply: Completion, tried: Quirks) -> Quirks:
        """What to assume next, if the server may not be passing the schema on to the model."""
        if dialect.honours_schema or not reply.output.text or self._is_at_openai:
            return _NO_QUIRKS
        if self.spec.api == "auto" and path_for(self.spec, reply.quirks) == RESPONSES and not tried:
            return frozenset({Quirk.SCHEMA_NEEDS_CHAT})
        return frozenset({Quirk.IGNORES_SCHEMA})

    def _learn(
        self, dialect: Dialect, reply: Completion, tried: Quirks, call_context: CallContext
    ) -> list[str]:
        """Keeps what worked, unless other calls have shown that the bad reply was a mishap."""
        if not dialect.honours_schema:
            dialect.learn(tried & reply.quirks)
            dialect.honours_schema = (reply.output.text or "").lstrip().startswith("{")
        notes = notes_on(self.spec, reply.quirks & dialect.quirks)
        for note in notes:
            call_context.note(note)
        return notes

    @contextmanager
    def _behind_a_scout(self, dialect: Dialect, call_context: CallContext) -> Iterator[None]:
        """An unlisted model's first question goes alone, so that only one pays for its quirks."""
        if dialect.scouted.is_set() or self._is_at_openai or listing(self.spec) is not None:
            yield
        elif dialect.scout.acquire(blocking=False):
            try:
                yield
            finally:
                dialect.scouted.set()
        else:
            call_context.settle()
            deadline = time.monotonic() + _LONGEST_WAIT_FOR_SCOUT
            while not dialect.scouted.wait(0.25) and time.monotonic() < deadline:
                call_context.check()
            dialect.scouted.set()
            yield

    @property
    def _is_at_openai(self) -> bool:
        return base_url_of(self.spec) == OPENAI_URL

    def _cache_key(self, base_url: str, question: Question, sample: int) -> str:
        spec = self.spec
        model = [base_url, spec.model, spec.api]
        settings = [spec.temperature, spec.reasoning_effort, spec.max_output_tokens]
        # The order of a schema's properties matters: a reason comes before its score.
        asked = [question.name, question.instructions, question.content, to_json(question.schema)]
        return digest(["verdict", model, settings, asked, sample])


def _verdict_in(reply: Completion, question: Question, spec: ModelSpec) -> dict[str, Any]:
    if reply.output.cut_off or reached_limit(reply.body, spec.max_output_tokens):
        raise Unusable("it was cut off")
    if not reply.output.text:
        raise Unusable("it was a refusal" if reply.output.refusal else "it was empty")
    return read_verdict(reply.output.text, question.schema)
