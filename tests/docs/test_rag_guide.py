"""Follows docs/guides/rag.md from top to bottom, with the example application and a server."""

import os
import re
import shlex
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import yaml

from tests.support.manual import FENCED, ROOT
from tests.support.servers import wait_until
from tests.support.streams import chunk, sse, streamed

GUIDE = ROOT / "docs/guides/rag.md"
APPLICATION, SERVER = "http://127.0.0.1:8080", "http://127.0.0.1:8000"
UNKNOWN = "The documents do not say."
QUESTIONS = (ROOT / "examples/rag/questions.txt").read_text().splitlines()
OFF_TOPIC = {
    "borrowing": "Do you lend tools?",
    "fees": "Is tax added?",
    "visiting": "Where do I park?",
}


def words(text):
    return set(re.findall(r"\w{4,}", text.lower()))


def sentences(text):
    return re.findall(r"[A-Z][^.\n#]{30,}\.", text)


def model(request):
    """Answers with a whole sentence of its passages, and judges by comparing words."""
    given = dict(re.findall(r"<(?:document-)?([a-z]+)-\w{6}>\n(.*?)\n</", request.user, re.S))
    answer = given.get("answer")
    match request.schema_name:
        case "draft":
            quote = (sentences(given.get("part", "")) or sentences(given["passage"]))[0]
            if "quote" not in request.schema["properties"]:
                return {"missing": "This.", "question": OFF_TOPIC[Path(given["name"]).stem]}
            question = max(QUESTIONS, key=lambda each: len(words(each) & words(quote)))
            return {"quote": quote, "question": question, "answer": quote}
        case "correctness":
            verdict = "correct" if answer == given["expected"] else "incorrect"
            return {"reason": f"It is {verdict}.", "verdict": verdict}
        case "relevance":
            score, reason = (0, "It declines.") if answer == UNKNOWN else (5, "It answers.")
            return {name: {"reason": reason, "score": score} for name in request.schema["required"]}
        case "faithfulness":
            claim = {"text": answer, "evidence": answer, "verdict": "supported"}
            return {"claims": [] if answer == UNKNOWN else [claim]}
    asked = words(request.user)
    known = [each for each in sentences(request.system.partition("\n")[2]) if asked & words(each)]
    text = max(known, key=lambda each: len(asked & words(each)), default=UNKNOWN)
    usage = {"choices": [], "usage": {"prompt_tokens": 200, "completion_tokens": 20}}
    pieces = [chunk(content=text[:9]), chunk(content=text[9:]), chunk("stop"), chunk() | usage]
    return streamed(sse(*pieces, "[DONE]"))


class Reader:
    """Does what the guide says. Each server takes a free port in place of the guide's."""

    def __init__(self, site, evalq):
        self.site, self.evalq = site, evalq
        self.addresses = {}
        self.application = None

    def type(self, line):
        if line in ("cd examples/rag", "pip install -r requirements.txt"):
            return ""
        line = re.sub(r"http://127.0.0.1:\d+", lambda found: self.addresses[found[0]], line)
        command = shlex.split(line, comments=True)
        if command == ["evalq", "serve"]:
            self.addresses[SERVER] = address_of(self.site.spawn("serve", "--port", 0))
        elif command[0] == "evalq":
            outcome = self.evalq(*command[1:], expect=int(line.endswith("# exits with 1")))
            return outcome.out
        elif "python" in command:
            self.restart(command)
        else:
            self.ask_for_a_day(line)
        return ""

    def restart(self, command):
        if self.application:
            self.application.send_signal(signal.SIGINT)
            self.application.wait()
        command = ["env", *(sys.executable if word == "python" else word for word in command)]
        env = {"OTEL_BSP_SCHEDULE_DELAY": "100"}
        self.application = self.site.spawn("--port", 0, command=command, env=env)
        before, now = self.addresses.get(APPLICATION), address_of(self.application)
        self.addresses[APPLICATION] = now
        if before:
            file = Path("benchmark.yaml")
            file.write_text(file.read_text().replace(before, now))

    def ask_for_a_day(self, loop):
        with closing(sqlite3.connect(".evalq/evalq.db", 60, isolation_level=None)) as database:

            def traces():
                return database.execute("select count(*) from evalq_span where is_root").fetchone()[
                    0
                ]

            expected = traces() + len(QUESTIONS)
            subprocess.run(["bash", "-ec", loop], check=True)
            wait_until(lambda: traces() == expected, 60, "the traces to arrive")

    def edit(self, block):
        file = Path(re.match(r"# in (\S+)", block)[1])
        if not file.exists():
            file.write_text(block)
        elif "metrics" in (change := yaml.safe_load(block)):
            file.write_text(file.read_text().replace("# - retrieval_recall", "- retrieval_recall"))
            assert yaml.safe_load(file.read_text())["metrics"] == change["metrics"]
        else:
            file.write_text(re.sub(r"(?m)^dataset: .*", block.splitlines()[1], file.read_text()))


def address_of(process):
    def said():
        output = process.out.read_text() + process.log.read_text()
        assert process.poll() is None, output
        return re.search(r"Listening on (http://[\d.:]+)", output)

    return wait_until(said, 120)[1]


def steady(text):
    """Text without what changes from run to run: ids, ports, times and the lines' breaks."""
    text = re.sub(r"\b[0-9a-f]{8,32}\b|(?<=127.0.0.1:)\d+|[\d.]+ m?s\b", "_", text)
    return " ".join(text.split())


def test_the_guides_commands_print_what_it_shows(laptop, evalq, provider, monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    provider.script = model
    for name in ("app.py", "questions.txt"):
        shutil.copy(ROOT / "examples/rag" / name, name)
    shutil.copytree(ROOT / "examples/rag/documents", "documents")
    reader, printed = Reader(laptop, evalq), ""
    for kind, block in FENCED.findall(GUIDE.read_text(encoding="utf-8")):
        if kind == "sh":
            printed = "".join(map(reader.type, block.splitlines()))
        elif kind == "yaml":
            reader.edit(block)
        else:
            assert block.strip()
            for line in block.splitlines():
                assert steady(line) in steady(printed), printed
