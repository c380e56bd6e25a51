from hypothesis import given
from hypothesis import strategies as st

from evalq.web.pages.marking import MOST_WORDS, mark_quotes, word_diff


def marked(stretches):
    return [stretch.text for stretch in stretches if stretch.marks]


@given(st.text(), st.text())
def test_a_diff_loses_no_text(before, after):
    diff = word_diff(before, after)
    assert ["".join(stretch.text for stretch in side) for side in diff[:2]] == [before, after]


def test_whole_words_and_numbers_are_marked_and_single_characters_in_chinese():
    diff = word_diff("It costs 1.50 now. 今天下雨", "It costs 1.55 now. 明天下雨")
    assert (marked(diff.before), marked(diff.after)) == (["1.50", "今"], ["1.55", "明"])


def test_texts_too_long_to_line_up_say_so():
    diff = word_diff("a " * (MOST_WORDS + 1), "b")
    assert (diff.too_long, marked(diff.before)) == (True, [])


def test_quotes_may_overlap_span_passages_or_be_absent():
    first, second = mark_quotes(["a b c", "d e"], {1: ["a b"], 2: ["b c\n\nd"], 3: ["z"]})
    assert [(each.text, each.marks) for each in first] == [
        ("a ", (1,)),
        ("b", (1, 2)),
        (" c", (2,)),
    ]
    assert marked(second) == ["d"]
