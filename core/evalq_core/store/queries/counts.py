"""How many turns, tool calls and tokens a run's answers took."""

from collections import Counter

from sqlalchemy import func, select

from evalq_core.cases.transcript import count_tool_calls, count_turns
from evalq_core.record import Count
from evalq_core.store.database import Database
from evalq_core.store.paging import PAGE, pages
from evalq_core.store.schema.tables import ANSWER, CHARGES, TASKS, Run
from evalq_core.store.transcripts import transcripts_read


def counts_of(database: Database, run: Run) -> dict[str, Count]:
    """Means over the answers. They wait for the run's end, as they read every transcript."""
    if not run.config.has_answer_rows or run.tasks_done < run.tasks_total:
        return {}
    answered = TASKS.c.run_id == run.id, TASKS.c.step == ANSWER, TASKS.c.status == "answered"
    totals = select(func.count(), func.count().filter(TASKS.c.unmetered)).where(*answered)
    answers, unmetered = database.rows(totals)[0]
    if not answers:
        return {}
    sums = _conversations(database, run, answers)
    tokens = select(func.sum(CHARGES.c.input_tokens + CHARGES.c.output_tokens))
    tokens = tokens.where(CHARGES.c.run_id == run.id, CHARGES.c.step == ANSWER)
    if not unmetered and (used := database.scalars(tokens)[0]):
        sums["tokens"] = int(used)
    return {name: Count(mean=total / answers, total=total) for name, total in sums.items()}


def _conversations(database: Database, run: Run, answers: int) -> dict[str, int]:
    """Total turns and tool calls, if there is any conversation. An answer with none is one turn."""
    # A dataset's only recording serves every repeat.
    weight = run.config.repeats if run.config.recorded_repeats == 1 else 1
    totals: Counter[str] = Counter()
    query, position = transcripts_read(run)
    if not database.rows(query.with_only_columns(position).limit(1)):
        return {}
    for page in pages(database, query, position, run.cases, PAGE):
        for *_, transcript in page:
            if messages := transcript.get("messages"):
                start = transcript.get("added_from", 0)
                if turns := count_turns(messages, start):
                    totals["turns"] += weight * (turns - 1)
                    totals["tool_calls"] += weight * count_tool_calls(messages, start)
    return {**totals, "turns": answers + totals["turns"]} if totals else {}
