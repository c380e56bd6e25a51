"""What `doctor` found."""

from evalq.operations.diagnosis import Diagnosis
from evalq.views.labels import margin
from evalq.views.page import Page

_STYLES = {"ok": None, "warning": "yellow", "failed": "red"}


def diagnosis_page(diagnosis: Diagnosis) -> Page:
    page = Page()
    for check in diagnosis.checks:
        label = margin(check.status)
        page.text(f"{check.name}: {check.detail}", _STYLES[check.status], label)
        if check.fix:
            page.text(check.fix, "cyan", margin())
    return page
