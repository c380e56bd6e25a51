import subprocess
import sys

import httpx2

from tests.support.provider import FakeProvider

BODY = {"model": "gpt-5.6-terra", "input": "Hello"}


def test_the_rate_limit_refuses_and_announces_itself():
    with FakeProvider(rate_limit=0.05, burst=2) as provider, httpx2.Client(trust_env=False) as http:
        replies = [http.post(f"{provider.base_url}/responses", json=BODY) for _ in range(3)]
    assert [reply.status_code for reply in replies] == [200, 200, 429]
    assert replies[0].headers["x-ratelimit-limit-requests"] == "3"
    assert int(replies[2].headers["retry-after-ms"]) > 0
    assert (provider.refusals, provider.summary()["repeated"]) == (1, 1)


def test_as_a_process_its_ledger_is_read_and_reset_over_http(request):
    command = [sys.executable, "-m", "tests.support.provider"]
    with subprocess.Popen(command, cwd=request.config.rootpath, stdout=subprocess.PIPE) as process:
        try:
            url = process.stdout.readline().decode().strip().removesuffix("/v1")
            with httpx2.Client(base_url=url, trust_env=False) as http:
                http.post("/v1/responses", json=BODY)
                assert [entry["cost"] > 0 for entry in http.get("/ledger").json()] == [True]
                http.post("/reset")
                assert http.get("/summary").json()["requests"] == 0
        finally:
            process.terminate()
