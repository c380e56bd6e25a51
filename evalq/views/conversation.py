"""A conversation in the terminal."""

from collections.abc import Sequence

from evalq.reports.conversation import CallFinding, ShownCall, ShownConversation
from evalq.views.page import Page

_MARGIN = 11
_FINDING_MARGIN = 16
_RESULT_LINES = 2


def add_conversation(page: Page, conversation: ShownConversation) -> None:
    page.text(f"Conversation: {conversation.size}", "dim")
    for message in conversation.messages:
        label = message.role.capitalize().ljust(_MARGIN)
        if message.reasoning:
            page.text(message.reasoning, "dim", "Thinking".ljust(_MARGIN))
        if message.text.strip() or not message.calls:
            page.text(message.text or "(empty)", "bold" if message.role == "user" else None, label)
        for call in message.calls:
            _add_call(page, call)
    for metric, expected in conversation.missing:
        page.text(f"{expected} ({metric})", "red", "Missing".ljust(_MARGIN))
    page.gap()


def add_call_findings(page: Page, findings: Sequence[CallFinding]) -> None:
    for finding in findings:
        label = f"  {finding.verdict}".ljust(_FINDING_MARGIN)
        page.text("\n".join(finding.lines), "red" if finding.is_fault else "dim", label)


def _add_call(page: Page, shown: ShownCall) -> None:
    call, label = shown.call, f"Call {shown.number or ''}".ljust(_MARGIN)
    page.text(f"{call.name} {call.raw_arguments}", "cyan", label)
    faults = ["the arguments are not a JSON object"] * (call.arguments is None)
    for fault in faults + [f"{verdict} ({metric})" for metric, verdict in shown.marks]:
        page.text(fault, "red", "  wrong".ljust(_MARGIN))
    if call.result is not None:
        label = ("  failed" if call.is_error else "  result").ljust(_MARGIN)
        page.excerpt(call.result or "(empty)", "dim", label, _RESULT_LINES)
