"""OTLP's JSON for the traces of a small retrieval application."""

import json
import time


def value(given):
    if isinstance(given, int):
        return {"intValue": str(given)}
    return {"stringValue": given if isinstance(given, str) else json.dumps(given)}


def span(trace, number, attributes=None, parent=1, ago=0, **fields):
    """Span 1 is the root, which lasts two seconds. The others follow each other within it."""
    start = time.time_ns() - int((ago + 2) * 1e9) + number * 10**7
    return {
        "traceId": f"{trace:032X}",
        "spanId": f"{number:016x}",
        "parentSpanId": "" if number == 1 else f"{parent:016x}",
        "startTimeUnixNano": str(start),
        "endTimeUnixNano": start + (2 * 10**9 if number == 1 else 10**6),
        "attributes": [{"key": k, "value": value(v)} for k, v in (attributes or {}).items()],
        **fields,
    }


def says(role, *parts):
    typed = [{"type": "text", "content": p} if isinstance(p, str) else p for p in parts]
    return {"role": role, "parts": typed}


def chat(asked, reply, model="gpt-4o-mini"):
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": model,
        "gen_ai.usage.input_tokens": 1000,
        "gen_ai.usage.output_tokens": 100,
        "gen_ai.input.messages": asked,
        "gen_ai.output.messages": [reply],
    }


def rag(trace, answer="At noon.", **options):
    """A root, a retrieval and a model's call."""
    found = [{"id": "timetable", "content": f"Ferry {trace} leaves at noon.", "score": 0.9}]
    retrieval = {"gen_ai.operation.name": "retrieval", "gen_ai.retrieval.documents": found}
    asked = [says("system", "Be brief."), says("user", f"When does ferry {trace} leave?")]
    steps = [{}, retrieval, chat(asked, says("assistant", answer))]
    return [span(trace, number, step, **options) for number, step in enumerate(steps, 1)]


def export(spans, service="ferry"):
    resource = {"attributes": [{"key": "service.name", "value": value(service)}]}
    return {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": spans}]}]}
