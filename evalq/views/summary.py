"""A run's summary, which fits one screen."""

from collections import Counter
from collections.abc import Iterator, Sequence

from evalq.reports.preference import preference_lines
from evalq.reports.reasons import count_reasons
from evalq.reports.wording import excerpt, money, score, seconds, unmetered
from evalq.views.advice import next_command, worst_cases
from evalq.views.labels import margin, title_of
from evalq.views.listing import add_standings
from evalq.views.page import SCREEN_LINES, Page
from evalq.views.scores import add_scores, add_slices_in_brief
from evalq_core.analysis.pareto import pareto_front
from evalq_core.analysis.preference import Preference
from evalq_core.record import Cost, RunRecord, SimulatedUser, TargetHealth, Times, WorstCase
from evalq_core.wording import count

_SLICE_LINES_OF_EACH = 9
_REASONS_SHOWN = 2
_ID_WIDTH = 32  # A trace's id fits, so that it can be copied.


def summary_page(record: RunRecord) -> Page:
    """One run's summary. Its slices get the lines that the rest leaves."""
    rest = _summary_page(record.model_copy(update={"slices": {}}), 0)
    return _summary_page(record, SCREEN_LINES - len(rest.render().splitlines())).fit_screen()


def _summary_page(record: RunRecord, room_for_slices: int) -> Page:
    page = Page()
    _add_figures(page, record, room_for_slices)
    if worst := worst_cases(record):
        page.table(map(_worst_row, worst), "<<>~", label=margin("Worst"))
    _add_verdict(page, record)
    if command := next_command(record):
        page.verbatim(command, "cyan", margin("Next"))
    return page


def summaries_page(records: Sequence[RunRecord]) -> Page:
    """The summaries of runs that were started together, and cannot be compared as they stand."""
    if len(records) == 1:
        return summary_page(records[0])
    page = Page()
    for record in records:
        _add_figures(page, record, _SLICE_LINES_OF_EACH)
        _add_verdict(page, record)
        if not record.trustworthy and (command := next_command(record)):
            page.verbatim(command, "cyan", margin("Next"))
        page.gap()
    is_one_group = all(record.group == records[0].group for record in records)
    if is_one_group and any(record.status == "complete" for record in records):
        add_standings(page, records, pareto_front(records))
        page.verbatim(f"evalq compare {records[0].id}", "cyan", margin("Next"))
    return page


def _add_figures(page: Page, record: RunRecord, room_for_slices: int) -> None:
    page.excerpt(f"{title_of(record)}: {record.status}", "bold")
    page.text(", ".join(_particulars(record)), "dim")
    if not record.progress.done and record.status != "complete":
        return
    page.gap()
    if isinstance(record, Preference):
        _add_preference(page, record)
    else:
        add_scores(page, record)
    add_slices_in_brief(page, record, room_for_slices)
    if room_for_slices > 0 or not record.slices:
        page.gap()
    if latency := record.latency:
        page.text(_times(latency), label=margin("Latency"))
        if latency.first_token:
            page.text(f"first token: {_times(latency.first_token)}", label=margin(""))
    if counts := [f"{c.mean:,.1f} {name.replace('_', ' ')}" for name, c in record.counts.items()]:
        page.text(f"{', '.join(counts)} per answer", label=margin("Counts"))
    page.text(_cost(record), label=margin("Cost"))
    if record.user:
        page.text(_user(record.user), label=margin("User"))
    if record.target and (trouble := target_trouble(record.target)):
        page.text(trouble, "yellow", margin("Target"))
    errors = sum(each.errors - each.target_errors for each in record.scores.values())
    errors += record.target.failures if record.target else 0
    skips = sum(each.skipped - each.unsampled for each in record.scores.values())
    _add_reasons(page, "Errors", count_reasons(record, errors=True), _REASONS_SHOWN, errors)
    _add_reasons(page, "Skipped", count_reasons(record, errors=False), 1, skips)


def _add_preference(page: Page, found: Preference) -> None:
    for heading, line in preference_lines(found):
        page.text(line, label=margin(heading))
    if found.trustworthy:
        page.text(found.finding, "bold", margin())


def _add_verdict(page: Page, record: RunRecord) -> None:
    for note in record.notes:
        page.text(note, "yellow", margin("Note"))
    if record.status in ("paused", "cancelled"):
        so_far = " The figures are only of the cases that have ended." * bool(record.progress.done)
        page.text(f"{record.reason or ''}{so_far}", "red", margin(record.status.title()))
    elif record.status == "complete":
        for at, problem in enumerate(record.problems):
            page.text(problem, "red", margin("" if at else "Unsound"))


def _particulars(record: RunRecord) -> Iterator[str]:
    yield f"Run {record.id}"
    yield count(record.cases, "case") + (f" x {record.repeats}" if record.repeats > 1 else "")
    if record.status != "complete":
        yield f"{record.progress.done:,} of {count(record.progress.total, 'task')} done"
    elif record.duration is not None:
        yield seconds(record.duration)
    yield f"{record.date:%Y-%m-%d %H:%M} UTC"
    if record.commit:
        yield f"commit {record.commit[:12]}"
    if record.environment:
        yield record.environment
    if isinstance(record, Preference):
        yield f"BEFORE {record.before}, AFTER {record.after}"
    if record.rescored_from:
        yield f"answers of {record.rescored_from}"


def _times(times: Times) -> str:
    return f"mean {seconds(times.mean)}, p50 {seconds(times.p50)}, p95 {seconds(times.p95)}"


def _user(user: SimulatedUser) -> str:
    facts = [f"simulated in {count(user.conversations, 'conversation')}"]
    if user.latency:
        facts.append(f"{seconds(user.latency.mean)} in each")
    if user.out_of_turns:
        facts.append(f"{user.out_of_turns:,} reached max_turns")
    if user.failures:
        facts.append(f"it failed in {user.failures:,} more")
    return "; ".join(facts)


def _cost(record: RunRecord) -> str:
    cost = record.cost
    text = money(cost.total)
    has_target = record.target or record.cost.answers != 0
    if cost.user != 0:
        user = f"the simulated user {money(cost.user)}"
        text += f" (answers {money(cost.answers)}, {user}, scoring {money(cost.scoring)})"
    elif has_target and not (cost.answers is None and cost.total == cost.scoring):
        text += f" (answers {money(cost.answers)}, scoring {money(cost.scoring)})"
    elif cost.total != 0 or has_target:
        text += " for scoring"
    if cost.spent != cost.total:
        text += f"; this run spent {money(cost.spent)}"
    return "; ".join([text, *uncounted(cost)])


def uncounted(cost: Cost) -> Iterator[str]:
    if cost.unpriced:
        yield f"no price for {', '.join(cost.unpriced)}"
    yield from unmetered(cost)


def target_trouble(health: TargetHealth) -> str:
    trouble = []
    if health.first_attempt_failures:
        trouble.append(
            f"{health.first_attempt_failures:,} of {health.answers:,} failed at the first attempt "
            f"({health.first_attempt_failure_rate:.1%}), {health.failures:,} for good"
        )
    if health.cut_off:
        trouble.append(f"{count(health.cut_off, 'answer')} cut off")
    return "; ".join(trouble)


def _add_reasons(
    page: Page, name: str, reasons: Counter[tuple[str, str]], shown: int, total: int
) -> None:
    """That there are more is told before the reason, whose end may be cut."""
    commonest = reasons.most_common(shown)
    explained = sum(times for _, times in commonest)
    for at, ((source, reason), times) in enumerate(commonest):
        whole = f"{total:,} in all; " if not at and total > explained else ""
        label = margin("" if at else name)
        page.excerpt(
            f"{whole}{times:,} x {source}: {reason}", label=label, lines=1 if at else shown
        )


def _worst_row(case: WorstCase) -> list[str]:
    return [excerpt(case.id, _ID_WIDTH), case.metric, score(case.value), case.input or ""]
