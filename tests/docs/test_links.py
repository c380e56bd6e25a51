import re

import pytest

from tests.support.manual import PAGES, ROOT, name_of, prose


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\(([^):]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w/-]+\.md)", prose(ROOT / "README.md")))
    assert listed == {name_of(page).removeprefix("docs/") for page in ROOT.glob("docs/**/*.md")}
