from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from evalq.views.page import Page

TEXT = st.text(st.sampled_from("ab é猫\n\t\r\x1b\x00\x9b\u202e\ud800"), max_size=300)


@given(TEXT, st.integers(40, 120))
def test_any_text_is_inert_and_keeps_to_the_width(text, width):
    page = Page()
    page.text(text, label="Input  ")
    page.excerpt(text, label="Input  ", lines=2)
    page.table([["a", text], text], "<~")
    page.table([[text, "1"]], "=>")
    for line in page.render(width, on_screen=True).split("\n"):
        assert line.isprintable() and cell_len(line) <= width


@given(st.text("abc 猫\n", max_size=300))
def test_wrapping_loses_nothing_and_an_excerpt_says_when_it_does(text):
    whole, excerpt = Page(), Page()
    whole.text(text)
    excerpt.excerpt(text, lines=2)
    assert "".join(whole.render(40).split()) == "".join(text.split())
    shown = "".join(excerpt.render(40).split())
    assert shown == "".join(text.split()) or shown.endswith("...")


def test_only_a_screen_shortens_names_and_titles():
    page = Page()
    titles = ["target", "similarity", "relevance", "faithfulness"]
    page.table([["a-model-with-a-long-name v2", "0.1", "0.2", "0.3"]], "=>>>", titles)
    assert page.render(40).split()[:6] == [*titles, "a-model-with-a-long-name", "v2"]
    assert page.render(40, on_screen=True).splitlines() == [
        "target            simil.  relev.  faith.",
        "a-model-w...e v2     0.1     0.2     0.3",
    ]
