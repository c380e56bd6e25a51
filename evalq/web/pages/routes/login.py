"""Logging in and out."""

from typing import Annotated

from fastapi import APIRouter, Form, Request, Response

from evalq.web import access
from evalq.web.pages.routes.replies import go_to, show

router = APIRouter()


@router.get(access.LOGIN_PATH)
def login_page(request: Request, next: str = "") -> Response:
    if access.is_signed_in(request):
        return go_to(next)
    return show(request, "login.html", next=next, refusal=None)


@router.post(access.LOGIN_PATH)
def log_in(request: Request, token: Annotated[str, Form()], next: str = "") -> Response:
    response = go_to(next)
    access.sign_in(request, response, token)
    return response


@router.post("/logout")
def log_out(request: Request) -> Response:
    response = go_to(access.LOGIN_PATH)
    access.sign_out(request, response)
    return response
