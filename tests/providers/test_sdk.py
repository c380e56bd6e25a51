from evalq_core.providers.registry import chat_api
from evalq_core.spec.model import ModelSpec
from tests.support.provider import Raw


def test_later_requests_differ_from_the_first_only_in_their_body_and_cookie(provider):
    provider.script = lambda request: Raw(
        {}, headers={"Set-Cookie": f"at={request.body['n']}; Path=/"}
    )
    client = chat_api(ModelSpec(model="any")).client(5)
    client.post("/responses", {"n": 0})
    bodies = [{"n": 1, "input": "é" * 50}, {"n": 2}, {"n": 3, "input": "x" * 500}]
    for body in bodies:
        client.post("/chat/completions", body)

    first, *later = provider.requests
    assert [request.body for request in later] == bodies
    assert [request.headers.pop("cookie") for request in later] == ["at=0", "at=1", "at=2"]
    for request in later:
        assert request.path.endswith("/chat/completions")
        assert request.headers | {"content-length": ""} == first.headers | {"content-length": ""}
