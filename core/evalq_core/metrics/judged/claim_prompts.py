"""The three things that faithfulness asks of a judge."""

from collections.abc import Sequence

from evalq_core.cases.case import Case
from evalq_core.metrics.judged.base import TEXT, one_of, record
from evalq_core.metrics.judged.quoting import QUOTING_RULE, quoted, quoted_input
from evalq_core.providers.judge import judge_prompt
from evalq_core.providers.prompt import Prompt
from evalq_core.providers.tokens import estimate_tokens

TOKENS_PER_VERDICT = 70
# A reply restates each claim and quotes its evidence.
_REPLY_TOKENS_PER_ANSWER_TOKEN = 4

_EXTRACTING = """\
Split the whole answer into its factual claims, in its own language. Each claim states one fact \
and is clear by itself; use the question only to complete it. Refusals, admissions of not \
knowing, greetings and questions are not claims, so the list may be empty."""
_CHECKING = """\
Check each claim against the context alone, never your own knowledge. Give as evidence one short, \
unbroken, word-for-word quote from the context ("" if none bears on it), then the verdict:
- supported: the context states or clearly implies all of it
- contradicted: the context states something incompatible with it
- unsupported: neither"""
_FINDING = {"evidence": TEXT, "verdict": one_of("supported", "unsupported", "contradicted")}


def extract_and_check(case: Case, answer: str, context: str) -> Prompt:
    return judge_prompt(
        "faithfulness",
        f"{_EXTRACTING}\n{_CHECKING}\n{QUOTING_RULE}",
        [quoted("context", context), *quoted_input(case), quoted("answer", answer)],
        record(claims={"type": "array", "items": record(text=TEXT, **_FINDING)}),
        _REPLY_TOKENS_PER_ANSWER_TOKEN * estimate_tokens(answer),
    )


def extract(case: Case, answer: str) -> Prompt:
    return judge_prompt(
        "claims",
        f"{_EXTRACTING}\n{QUOTING_RULE}",
        [*quoted_input(case), quoted("answer", answer)],
        record(claims={"type": "array", "items": TEXT}),
        2 * estimate_tokens(answer),
    )


def check(claims: Sequence[str], context: str) -> Prompt:
    """Asks for verdicts, each under its claim's key, so that none can be dropped or misplaced."""
    keyed = {f"claim_{number}": claim for number, claim in enumerate(claims, 1)}
    return judge_prompt(
        "verdicts",
        f"{_CHECKING}\n{QUOTING_RULE}",
        [quoted("context", context), *(quoted(key, claim) for key, claim in keyed.items())],
        record(**dict.fromkeys(keyed, record(**_FINDING))),
        TOKENS_PER_VERDICT * len(claims),
    )
