"""Puts the server's routes together behind one guard."""

from importlib.metadata import version

from fastapi import FastAPI

from evalq.web.access import Access
from evalq.web.guard import Guard
from evalq.web.responses import Json, explain_errors
from evalq.web.service import Service


def create_app(service: Service) -> FastAPI:
    # The interactive documentation pages load their scripts from another host.
    app = FastAPI(
        title="evalq",
        version=version("evalq"),
        docs_url=None,
        redoc_url=None,
        default_response_class=Json,
    )
    app.state.access = Access(service.settings)
    app.add_middleware(Guard)
    explain_errors(app)
    return app
