import pytest


@pytest.fixture(autouse=True)
def keys(isolated, provider, monkeypatch):
    for name, value in provider.env.items():
        monkeypatch.setenv(name, value)
