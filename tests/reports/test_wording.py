from xml.etree.ElementTree import fromstring
from xml.sax.saxutils import escape

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalq.reports import wording

ANY_TEXT = st.text(st.characters(exclude_categories=()) | st.sampled_from("\0\x1b\r\ud800\uffff"))


@pytest.mark.parametrize(
    ("word", "value", "expected"),
    [
        (wording.money, None, "unknown"),
        (wording.money, 0, "$0"),
        (wording.money, 0.00000031, "$0.00000031"),
        (wording.money, 1204.5, "$1,204.50"),
        (wording.money, 0.009996, "$0.010"),
        (wording.money, -0.25, "-$0.25"),
        (wording.score, None, "n/a"),
        (wording.score, 0.99996, "0.999"),
        (wording.score, 0.00001, "0.001"),
        (wording.score, 1, "1.000"),
        (wording.delta, -0.0002, "-0.0002"),
        (wording.delta, -0.0, "0.000"),
        (wording.delta, 0.04, "+0.040"),
        (wording.interval, (0.89, 0.93), "[0.890, 0.930]"),
        (wording.seconds, 0.0004, "<1 ms"),
        (wording.seconds, 0.9999, "1.00 s"),
        (wording.seconds, 59.999, "1 min 00 s"),
        (wording.seconds, 7800, "2 h 10 min"),
        (wording.p_value, 0.00001, "<0.001"),
    ],
)
def test_figures(word, value, expected):
    assert word(value) == expected


@given(ANY_TEXT)
def test_printable_text_survives_xml_and_holds_no_terminal_code(text):
    safe = wording.printable(text)
    assert (fromstring(f"<a>{escape(safe)}</a>".encode()).text or "") == safe
    assert not set(safe) & set("\x1b\x9b\r\b\u202e")


@given(ANY_TEXT, st.integers(1, 20))
def test_an_excerpt_is_one_line_and_says_when_it_was_cut(text, limit):
    whole, line = wording.printable(" ".join(text.split())), wording.excerpt(text, limit)
    assert line == (whole if len(whole) <= limit else whole[: limit - 1] + "…")
