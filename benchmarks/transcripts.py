"""Time and peak memory of a run of recorded transcripts, at two sizes.

python -m benchmarks.transcripts [--cases 1000 10000]

Each transcript has 50 kB and ten tool calls, and is scored by `tool_calls` on SQLite.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.rig.processes import clear_environment, measure

CALLS = 10
RESULT = "The ferry leaves the north quay at noon, and has a few seats left. " * 72


def row(number):
    messages, expected = [{"role": "user", "content": f"Book ferry {number}."}], []
    for leg in range(CALLS):
        expected.append({"name": "book", "arguments": {"ferry": number, "leg": leg}})
        function = {"name": "book", "arguments": json.dumps(expected[-1]["arguments"])}
        messages += [
            {"role": "assistant", "tool_calls": [{"id": f"c{leg}", "function": function}]},
            {"role": "tool", "tool_call_id": f"c{leg}", "content": f"{number}: {RESULT}"},
        ]
    messages.append({"role": "assistant", "content": "It is booked."})
    return {"id": str(number), "messages": messages, "expected_tool_calls": expected}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, nargs="+", default=[1000, 10_000])
    sizes = parser.parse_args().cases
    clear_environment()
    print("| Transcripts | File, MB | Wall, s | CPU, s | Peak memory, MB |\n" + "|---" * 5 + "|")
    for cases in sizes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "cases.jsonl")
            with path.open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(row(number)) + "\n" for number in range(cases))
            run = [sys.executable, "-m", "evalq", "run", path, "--metric", "tool_calls", "--json"]
            used = measure(run, Path(folder), {"EVALQ_DATABASE_URL": f"sqlite:///{folder}/a.db"})
            score = used.json()["scores"]["tool_calls"]
            if (score["scored"], score["mean"]) != (cases, 1):
                sys.exit(f"The run did not pass every case: {score}")
            figures = (path.stat().st_size / 1e6, used.wall, used.cpu, used.peak_mb)
            print(f"| {cases:,} |", " | ".join(f"{each:.0f}" for each in figures), "|", flush=True)


if __name__ == "__main__":
    main()
