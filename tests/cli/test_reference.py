import os
from pathlib import Path

from evalq.cli.app import COMMANDS

REFERENCE = Path(__file__).parents[2] / "docs/commands.md"
UPDATE = "UPDATE_DOCS=1 pytest tests/cli/test_reference.py"


def test_the_command_reference_is_the_real_help(evalq):
    sections = [
        f"# Commands\n\nThis page is the output of `--help`. To refresh it: `{UPDATE}`.\n"
        "[Running a benchmark](running.md) explains the summary and the exit codes.\n",
        f"```text\n{evalq('--help').out}```\n",
        *(f"## evalq {name}\n\n```text\n{evalq(name, '--help').out}```\n" for name in COMMANDS),
    ]
    if os.environ.get("UPDATE_DOCS"):
        REFERENCE.write_text("\n".join(sections))
    assert REFERENCE.read_text() == "\n".join(sections), f"It is stale. Run: {UPDATE}"
