import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalq_core.errors import CaseFailed, ContextTooLong
from evalq_core.metrics.base import Skip
from evalq_core.metrics.judged.evidence import QuoteFinder
from evalq_core.metrics.judged.sections import sections
from evalq_core.providers.direct import DirectCallContext
from evalq_core.providers.tokens import estimate_tokens
from tests.support.provider import context_too_long, in_turn

SMALL = {"faithfulness": {"judge": {"model": "gpt-5.6-terra", "context_tokens": 3000}}}
FILLER = [f"Gull {number} nests here." for number in range(1500)]


def claim(text, verdict, evidence=""):
    return {"text": text, "evidence": evidence, "verdict": verdict}


def blocks(request):
    return dict(re.findall(r"<(\w+)-\w+>\n(.*?)\n</\1-", request.user, re.DOTALL))


def literal_judge(request):
    """Each sentence is a claim: supported if it is in the context, contradicted if negated."""
    texts = blocks(request)

    def finding(text):
        for evidence, verdict in [(text, "supported"), (f"Not: {text[:-1]}!", "contradicted")]:
            if evidence in texts["context"]:
                return {"evidence": evidence, "verdict": verdict}
        return {"evidence": "", "verdict": "unsupported"}

    if request.schema_name == "verdicts":
        return {key: finding(texts[key]) for key in request.schema["required"]}
    claims = [each.strip() for each in re.findall(r"[^.。]+[.。]", texts["answer"])]
    if request.schema_name == "claims":
        return {"claims": claims}
    return {"claims": [{"text": text, **finding(text)} for text in claims]}


def test_a_context_that_fits_takes_one_call(provider, score):
    provider.script = literal_judge
    context = ["九点开门。", "Tea is free. Not: Dogs may board!"]
    result = score(
        "faithfulness", "九点开门。Tea is free. Dogs may board. It sinks.", context=context
    )
    assert (result.value, result.parts) == (0.5, {"unsupported": 0.25, "contradicted": 0.25})
    assert result.details["claims"][2:] == [
        claim("Dogs may board.", "contradicted", "Not: Dogs may board!"),
        claim("It sinks.", "unsupported", None),
    ]
    assert len(provider.ledger) == 1


def test_an_invented_quote_is_dropped_and_the_verdict_stands(provider, score):
    provider.script = in_turn({"claims": [claim("", "supported", "It leaves at seven.")]})
    result = score("faithfulness", "Six.", context=["It leaves at six."])
    assert result.value == 1
    assert result.details["claims"] == [{**claim("", "supported", None), "quote_dropped": True}]


@pytest.mark.parametrize(
    ("more", "verdict", "quote", "notes"),
    [
        ("", "supported", "leaves at six", 0),
        ("", "contradicted", "leaves at seven", 0),
        ("", "supported", "leaves at seven", 1),
        (" Tickets cost twelve euros.", "supported", "leaves at six", 1),
    ],
)
def test_the_run_is_told_when_a_score_may_be_too_high(provider, score, more, verdict, quote, notes):
    said, calls = "The ferry leaves at six.", DirectCallContext()
    provider.script = in_turn({"claims": [claim(said, verdict, quote)]})
    score("faithfulness", said + more, context=["It leaves at six."], call_context=calls)
    assert ["may be too high" in note for note in calls.notes] == [True] * notes


@pytest.mark.parametrize(
    ("quote", "found"),
    [
        ("l'été  est\nCHAUD", "L’été est chaud"),
        ('"die strasse"', "« Die Straße »"),
        ("“est chaud.”", "est chaud."),
        ("ist lang \ufffd", "ist lang \ud83d"),
        ("L'ete est chaud", None),
        ("L’été … chaud", None),
        (" ", None),
    ],
)
def test_only_spacing_case_and_quote_marks_are_forgiven(quote, found):
    assert QuoteFinder("İß: L’été est chaud. « Die Straße » ist lang \ud83d").find(quote) == found


def test_no_context_and_no_claims_are_skips(provider, score):
    assert score("faithfulness", "Six.") == Skip("no context", applies=False)
    assert score("faithfulness", " ", context=["Six."]).reason == "no claims"
    assert provider.ledger == []
    provider.script = lambda request: {"claims": []}
    assert score("faithfulness", "I cannot tell.", context=["Six."]).reason == "no claims"
    assert score("faithfulness", "I cannot tell.", context=[]).reason == "no claims"


@pytest.mark.parametrize("context", [[], [" "]])
def test_an_empty_context_supports_nothing(provider, score, context):
    provider.script = literal_judge
    result = score("faithfulness", "Tea is free.", context=context)
    assert (result.value, result.parts["unsupported"], len(provider.ledger)) == (0, 1, 1)


@pytest.mark.parametrize("metric", [SMALL, "faithfulness"])
def test_a_long_context_is_read_whole_and_any_support_counts(provider, score, metric):
    def script(request):
        return context_too_long() if len(request.user) > 7000 else literal_judge(request)

    provider.script = script
    context = ["Not: Tea is free! Not: Dogs may board!", " ".join(FILLER), "Tea is free."]
    call_context = DirectCallContext()
    result = score(
        metric, "Tea is free. Dogs may board. It sinks.", context=context, call_context=call_context
    )
    assert [(each["verdict"], each["evidence"]) for each in result.details["claims"]] == [
        ("supported", "Tea is free."),
        ("contradicted", "Not: Dogs may board!"),
        ("unsupported", None),
    ]
    answered = [entry.request for entry in provider.ledger if entry.status == 200]
    assert [request.schema_name for request in answered].count("claims") == 1
    read = "\n".join(request.user for request in answered)
    assert all(sentence in read for sentence in FILLER)
    assert not any("context_tokens" in note for note in call_context.notes)
    if metric is SMALL:
        assert len(answered) == len(provider.ledger)


@pytest.mark.parametrize("metric", [SMALL, "faithfulness"])
def test_a_long_answer_has_every_claim_judged(provider, score, metric):
    def script(request):
        too_long = len(request.user) > 3000 or len(request.schema["required"]) > 10
        return context_too_long() if too_long else literal_judge(request)

    provider.script = script
    result = score(metric, " ".join(FILLER[:160]), context=FILLER[:160:8])
    assert [each["text"] for each in result.details["claims"]] == FILLER[:160]
    assert result.value == 1 / 8


def test_a_judge_that_refuses_every_length_is_an_error_soon(provider, score):
    provider.script = lambda request: (
        literal_judge(request) if request.schema_name == "claims" else context_too_long()
    )
    with pytest.raises(ContextTooLong):
        score("faithfulness", "Tea is free. It sinks.", context=FILLER)
    assert len(provider.ledger) < 20


def test_two_verdicts_for_five_claims_is_an_error(provider, score):
    provider.script = lambda request: dict(list(literal_judge(request).items())[:2])
    with pytest.raises(CaseFailed, match="no usable verdict"):
        score(SMALL, " ".join(FILLER[:5]), context=FILLER)


def test_votes_are_on_the_same_claims(provider, score):
    def vote(*verdicts):
        return {f"claim_{n}": {"evidence": "", "verdict": v} for n, v in enumerate(verdicts, 1)}

    first = {"claims": [claim("A", "supported"), claim("B", "supported")]}
    provider.script = in_turn(first, *[vote("supported", "contradicted")] * 2)
    result = score({"faithfulness": {"votes": 3}}, "A. B.", context=["A."])
    assert result.value == 4 / 6
    assert result.parts == {"unsupported": 0, "contradicted": 2 / 6, "disagreement": 0.5}
    assert result.details["claims"][1]["verdict"] == "contradicted"


@given(
    st.lists(
        st.sampled_from(["word ", "End. ", "\n\n", "图书馆。", "x" * 300, "\ud83d"]), max_size=300
    )
)
def test_sections_fit_and_lose_nothing(pieces):
    text = "".join(f"{piece}{number}" for number, piece in enumerate(pieces))
    assert "".join(sections(text, 150, overlap=False)) == text
    overlapping = sections(text, 150)
    assert all(estimate_tokens(section) <= 150 for section in overlapping)
    assert text.startswith(overlapping[0])
    assert text.endswith(overlapping[-1])
    assert all(after[:15] in before for before, after in pairwise(overlapping))
