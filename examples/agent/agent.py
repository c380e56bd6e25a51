"""An invented agent for a bike-share service. Rules stand in for a model, so it needs no key."""

import re
from typing import Any

STATIONS = {"harbour": 3, "museum": 0, "market": 7}


def answer(question: str, messages: list[dict[str, Any]], checks_first: bool) -> dict[str, Any]:
    """One turn. `question` is what the user has just said, and `messages` all that was said."""
    said = " ".join(each["content"] for each in messages if each["role"] == "user").lower()
    if number := re.search(r"cancel.*?(r-\d+)", said):
        call = _call("cancel", {"reservation": number[1].upper()}, "cancelled")
        return {"output": f"{number[1].upper()} is cancelled.", "tool_calls": [call]}
    if "cancel" in said:
        return {"output": "What is the reservation's number?"}
    named = re.findall("|".join(STATIONS), said)
    if not named:
        return {"output": "At which station?"}
    station = named[-1]
    bikes = STATIONS[station]
    count = _call("count_bikes", {"station": station}, str(bikes))
    if "reserve" not in said or "how many" in question.lower():
        return {"output": f"The {station} has {bikes} bikes.", "tool_calls": [count]}
    if checks_first and not bikes:
        return {"output": f"Sorry, the {station} has no bikes.", "tool_calls": [count]}
    calls = [count] * checks_first + [_call("reserve", {"station": station}, "R-17")]
    return {"output": f"Your bike at the {station} is reserved: R-17.", "tool_calls": calls}


def _call(name: str, arguments: dict[str, str], result: str) -> dict[str, Any]:
    return {"name": name, "arguments": arguments, "result": result}
