"""Follows the guides to a first verdict, CI, traffic and a cluster, from top to bottom."""

import json
import os
import re
import shlex
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

from evalq.web.service import Service
from evalq_core.settings import load_settings
from tests.docs.test_rag_guide import steady
from tests.support.deploys import poll
from tests.support.manual import FENCED, ROOT
from tests.web.conftest import Server


class Reader(ExitStack):
    """Does what a guide says, with no key. Only a worker is a process of its own."""

    def __init__(self, evalq, monkeypatch):
        super().__init__()
        self.evalq, self.monkeypatch = evalq, monkeypatch
        self.server = self.cluster = None

    def follow(self, guide):
        printed = ""
        for kind, block in FENCED.findall((ROOT / "docs/guides" / guide).read_text("utf-8")):
            if kind == "sh":
                printed = "".join(map(self.type, block.splitlines()))
            elif kind == "yaml":
                Path(re.match(r"# in (\S+)", block)[1]).write_text(block, "utf-8")
            elif kind == "json":
                assert json.loads(block).items() <= json.loads(printed).items()
            else:
                assert block.strip()
                for line in block.splitlines():
                    assert steady(line) in steady(printed), printed

    def type(self, line):
        match shlex.split(line, comments=True):
            case ["cp", "-r", example, folder]:
                shutil.copytree(ROOT / example, folder)
            case ["cp", source, copy]:
                shutil.copy(source, copy)
            case ["rm", "-r", folder]:
                shutil.rmtree(folder)
            case ["cd", folder]:
                os.chdir(folder)
            case ["export", setting]:
                if (name := setting.partition("=")[0]).startswith("EVALQ_"):
                    self.monkeypatch.setenv(name, self.cluster.env[name])
            case ["evalq", "worker", *options]:
                self.cluster.worker(*options)
            case ["evalq", "serve"]:
                service = self.enter_context(Service(load_settings(), 4))
                self.server = self.enter_context(Server(service))
            case ["evalq", *arguments]:
                return self.evalq(*arguments, expect=int(line.endswith("# exits with 1"))).out
            case ["curl", address, "--json", body]:
                self.server.post(f"http://{address}", json=json.loads(body)).raise_for_status()
            case ["curl", address]:
                return json.dumps(poll(lambda: self.settled(address), "the verdict"))
            case _:
                pytest.fail(f"No way to type {line}")
        return ""

    def settled(self, address):
        reply = self.server.get(f"http://{address}").json()
        return reply["status"] not in ("queued", "running") and reply


@pytest.fixture
def reader(evalq, monkeypatch, provider):
    monkeypatch.delenv("OPENAI_API_KEY")
    with Reader(evalq, monkeypatch) as reader:
        yield reader
    assert not provider.ledger


@pytest.mark.parametrize("guide", ["start-here.md", "ci-and-deploys.md", "production-traffic.md"])
def test_a_guides_commands_print_what_it_shows(reader, guide):
    reader.follow(guide)


def test_the_guide_to_a_cluster(reader, cluster):
    reader.cluster = cluster
    reader.follow("cluster.md")
