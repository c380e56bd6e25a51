"""docker-compose.yml, as Compose reads it. Its services run as processes, with no Docker engine."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

from tests.support.servers import PostgresServer, RedisServer, free_port, wait_until

ROOT = Path(__file__).parents[2]
SECRETS = ("POSTGRES_PASSWORD", "REDIS_PASSWORD", "EVALQ_API_TOKEN", "EVALQ_FLOWER_AUTH")


@pytest.fixture
def filled(provider):
    """What a user writes into .env."""
    values = {name: secrets.token_hex(24) for name in SECRETS}
    return values | {"EVALQ_FLOWER_AUTH": f"ops:{values['EVALQ_FLOWER_AUTH']}"} | provider.env


@pytest.fixture
def compose_config(program, tmp_path):
    folder = tmp_path / "checkout"
    folder.mkdir()
    shutil.copy(ROOT / "docker-compose.yml", folder)

    def read(values):
        text = (ROOT / ".env.example").read_text()
        for name, value in values.items():
            text, found = re.subn(rf"(?m)^(# )?{name}=$", f"{name}={value}", text)
            assert found == 1, f".env.example has no blank {name}"
        (folder / ".env").write_text(text)
        return subprocess.run(
            [program("docker-compose"), "config", "--format", "json"],
            cwd=folder,
            env={"HOME": str(folder), "DOCKER_HOST": f"unix://{folder}/no-engine"},
            capture_output=True,
            text=True,
        )

    return read


@pytest.fixture
def services(compose_config, filled):
    done = compose_config(filled)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


@pytest.mark.parametrize("name", SECRETS)
def test_no_secret_has_a_default(compose_config, filled, name):
    done = compose_config(filled | {name: ""})
    assert done.returncode != 0
    assert name in done.stderr and "set it in .env" in done.stderr


def test_ports_stay_on_loopback_and_workers_can_scale(services, filled):
    assert set(services) == {"redis", "postgres", "worker", "serve", "flower"}
    assert {port["host_ip"] for s in services.values() for port in s.get("ports", ())} == {
        "127.0.0.1"
    }
    assert not {"ports", "container_name", "hostname"} & set(services["worker"])
    assert services["postgres"]["volumes"][0]["type"] == "volume"
    for name in ("OPENAI_API_KEY", "POSTGRES_PASSWORD", "EVALQ_API_TOKEN"):
        assert filled[name] not in json.dumps(services["flower"])


class ComposedRedis(RedisServer):
    def __init__(self, service, port, password):
        super().__init__()
        self.service, self.port, self.password = service, port, password

    def _command(self):
        return [super()._command()[0], *self.service["command"][1:]]


class ComposedPostgres(PostgresServer):
    """Like the image's entry point, it makes the user and the database that the variables name."""

    def __init__(self, service, port):
        super().__init__()
        self.service, self.port = service, port
        self.password = service["environment"]["POSTGRES_PASSWORD"]

    def __enter__(self):
        super().__enter__()
        with self._connect() as connection:
            assert connection.info.user == self.service["environment"]["POSTGRES_USER"]
            connection.execute(f"CREATE DATABASE {self.service['environment']['POSTGRES_DB']}")
        return self

    def _command(self):
        return [*super()._command(), *self.service["command"][1:]]


def on_this_machine(services):
    """Each service's name becomes 127.0.0.1, and its port a free one."""
    ports = {str(p["target"]): free_port() for s in services.values() for p in s.get("ports", ())}

    def moved(text):
        text = re.sub(rf"@({'|'.join(services)}):", "@127.0.0.1:", text)
        return re.sub(rf"\b({'|'.join(ports)})\b", lambda found: str(ports[found[0]]), text)

    for service in services.values():
        service["port"] = next((ports[str(p["target"])] for p in service.get("ports", ())), None)
        service["command"] = [*map(moved, service["command"])]
        service["check"] = [*map(moved, service["healthcheck"]["test"])]
        service["environment"] = {k: moved(v) for k, v in service["environment"].items()}


@pytest.mark.timeout(600)
def test_the_services_start_report_their_health_and_complete_a_run(
    services, filled, laptop, provider, evalq, monkeypatch, program
):
    program("pg_isready")
    on_this_machine(services)
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    # The containers get the provider's key from .env, or not at all.
    laptop.env = path
    for name in provider.env:
        monkeypatch.delenv(name)
    provider.api_key = filled["OPENAI_API_KEY"]

    def is_healthy(name):
        kind, *check = services[name]["check"]
        command = ["sh", "-c", *check] if kind == "CMD-SHELL" else check
        env = path | services[name]["environment"]
        return subprocess.run(command, env=env, capture_output=True).returncode == 0

    assert not any(map(is_healthy, services))
    redis, postgres = services["redis"], services["postgres"]
    with (
        ComposedRedis(redis, redis["port"], filled["REDIS_PASSWORD"]),
        ComposedPostgres(postgres, postgres["port"]),
    ):
        started = {
            name: laptop.spawn(command=services[name]["command"], env=services[name]["environment"])
            for name in ("worker", "serve", "flower")
        }
        laptop.await_ready(started["worker"])
        for name in services:
            wait_until(lambda name=name: is_healthy(name), 60, f"{name} to be healthy")

        for name in ("EVALQ_BROKER_URL", "EVALQ_DATABASE_URL"):
            monkeypatch.setenv(name, services["serve"]["environment"][name])
        evalq("add", laptop.benchmark(5, target={"model": "gpt-5-mini"}, metrics=["relevance"]))
        runs = f"http://127.0.0.1:{services['serve']['port']}/api/runs"
        token = {"Authorization": f"Bearer {filled['EVALQ_API_TOKEN']}"}
        with httpx2.Client(headers=token, timeout=60) as api:
            run = f"{runs}/{api.post(runs, json={'benchmark': 'support'}).json()['id']}"
            wait_until(lambda: api.get(run).json()["status"] == "complete", 90, "the run")
            assert api.get(run).json()["scores"]["relevance"]["scored"] == 5
        assert httpx2.get(runs, timeout=60).status_code == 401

        flower = f"http://127.0.0.1:{services['flower']['port']}/tasks"
        login = tuple(filled["EVALQ_FLOWER_AUTH"].split(":"))
        assert httpx2.get(flower, timeout=60).status_code == 401
        assert httpx2.get(flower, auth=login, timeout=60).status_code == 200

        for process in started.values():
            process.terminate()
        assert [process.wait(60) for process in started.values()] == [0, 0, 0]
        assert not is_healthy("worker")
