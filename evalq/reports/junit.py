"""The gate as JUnit XML, which is red exactly when the gate is.

A failed gate has failures and no errors, an incomplete one errors and no failures. Whatever went
wrong without deciding the verdict is reported as skipped, with its reason.
"""

from collections import Counter
from typing import BinaryIO
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from evalq.reports import wording
from evalq.reports.findings import erred_cases, movement, texts_of
from evalq_core.analysis.comparison_result import CaseChange
from evalq_core.analysis.gate.group import noting_ungated
from evalq_core.analysis.gate.result import GateResult
from evalq_core.analysis.gate.verdict import gate_run
from evalq_core.store.database import Database
from evalq_core.store.schema.tables import Run

ERRORS_LISTED = 200
_TEXT_LIMIT = 2000
_OUTCOMES = {"fail": "failure", "incomplete": "error"}


def write_junit(database: Database, run: Run, out: BinaryIO, baseline: Run | None) -> None:
    result = noting_ungated(database, gate_run(database, run, baseline))
    root = Element("testsuites", name="evalq")
    suite = _add(root, "testsuite", name=run.benchmark)
    suite.set("timestamp", result.run.date.strftime("%Y-%m-%dT%H:%M:%S"))
    properties = _add(suite, "properties")
    for name, value in _properties(result).items():
        if value is not None:
            _add(properties, "property", name=name, value=str(value))
    _add_checks(suite, result)
    if result.verdict == "fail":
        for change in result.broken:
            _add_case(suite, run, change, "failure")
    _add_errors(suite, database, run, result)
    said = dict.fromkeys([*result.reasons, *result.notes, *result.run.notes])
    _add(suite, "system-out", "\n".join(said))
    for element in (root, suite):
        element.attrib |= _totals(suite) | {"time": f"{result.run.duration or 0:.3f}"}
    indent(root)
    ElementTree(root).write(out, encoding="utf-8", xml_declaration=True)
    out.write(b"\n")


def _properties(result: GateResult) -> dict[str, object]:
    record = result.run
    properties: dict[str, object] = {
        "verdict": result.verdict,
        "run": record.id,
        "baseline": result.baseline.id if result.baseline else None,
        "model": record.model,
        "prompt_version": record.prompt_version,
        "commit": record.commit,
        "environment": record.environment,
        "cases": record.cases,
        "cost": "; ".join([wording.money(record.cost.total), *wording.unmetered(record.cost)]),
    }
    for metric, summary in record.scores.items():
        for figure in ("mean", "scored", "skipped", "errors"):
            properties[f"{metric}.{figure}"] = getattr(summary, figure)
    return properties


def _add_checks(suite: Element, result: GateResult) -> None:
    seen: Counter[str] = Counter()
    for check in result.checks:
        # CI servers keep only one test of each name.
        seen[check.name] += 1
        name = check.name if seen[check.name] == 1 else f"{check.name} ({seen[check.name]})"
        test = _add_test(suite, f"{result.run.benchmark}.gate", name)
        if check.verdict == "pass":
            _add(test, "system-out", check.reason)
        else:
            outcome = _OUTCOMES[check.verdict] if check.verdict == result.verdict else "skipped"
            _add(test, outcome, check.reason, message=check.reason)


def _add_errors(suite: Element, database: Database, run: Run, result: GateResult) -> None:
    too_many = any(check.rule in ("errors", "target_errors") for check in result.checks)
    outcome = "error" if too_many and result.verdict == "incomplete" else "skipped"
    told = {(c.metric, c.id) for c in result.broken} if result.verdict == "fail" else set()
    listed: Counter[str] = Counter()
    for change in erred_cases(database, run, result.run, ERRORS_LISTED + 1):
        listed[change.metric] += 1
        if listed[change.metric] > ERRORS_LISTED:
            test = _add_test(suite, f"{run.benchmark}.{change.metric}", "more errors")
            where = f"`evalq export {run.id} --format csv` has them all."
            said = f"Only the first {ERRORS_LISTED} are listed. {where}"
            _add(test, outcome, said, message=said)
        elif (change.metric, change.id) not in told:
            _add_case(suite, run, change, outcome)


def _add_case(suite: Element, run: Run, change: CaseChange, outcome: str) -> None:
    test = _add_test(suite, f"{run.benchmark}.{change.metric}", change.id)
    texts = "\n".join(f"{label}: {_shortened(text)}" for label, text in texts_of(change).items())
    message = f"{change.metric} {movement(change)}. {change.note or ''}"
    # GitLab shows the text and not the message, so the text begins with it.
    _add(
        test,
        outcome,
        f"{_shortened(message.strip())}\n{texts}",
        message=wording.excerpt(message, 300),
    )


def _shortened(text: str) -> str:
    more = len(text) - _TEXT_LIMIT
    return text if more <= 0 else f"{text[:_TEXT_LIMIT]}… ({more:,} more characters)"


def _add_test(suite: Element, classname: str, name: str) -> Element:
    return _add(suite, "testcase", classname=classname, name=name, time="0")


def _add(parent: Element, tag: str, text: str = "", /, **attributes: str) -> Element:
    safe = {name: wording.printable(value) for name, value in attributes.items()}
    element = SubElement(parent, tag, safe)
    element.text = wording.printable(text)
    return element


def _totals(suite: Element) -> dict[str, str]:
    paths = {
        "tests": "testcase",
        "failures": "testcase/failure",
        "errors": "testcase/error",
        "skipped": "testcase/skipped",
    }
    return {name: str(len(suite.findall(path))) for name, path in paths.items()}
