"""What each sender's hook says about a deploy. No address in it is kept or called."""

import hashlib
import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import parse_qs

from pydantic import TypeAdapter, ValidationError

from evalq.web.bodies import Name, read_object
from evalq_core.errors import InputError
from evalq_core.store.service.deploys import DeployEvent

_NAME: TypeAdapter[str] = TypeAdapter(Name)
_TIME = TypeAdapter(datetime)
_SUCCESS = ("success", "succeeded", "successful")
_SUCCESS_TYPE = re.compile(r"(?:.+\.)?deploy(?:ment|ed)?(?:[._-](?:succe\w+|completed?|finished))?")
_COMMIT_IN_URL = re.compile(r"/commit/([0-9a-f]{40,64})$")
_NOT_A_DEPLOY = "It is not a deploy event."
_NOT_A_SUCCESS = "The deploy's state is not success."


class Ignored(Exception):
    """A sound hook, which tells of something other than a successful deploy."""


def from_github(headers: Mapping[str, str], body: bytes) -> DeployEvent:
    if headers.get("x-github-event", "deployment_status") != "deployment_status":
        raise Ignored(_NOT_A_DEPLOY)
    # A form is the content type that GitHub offers first.
    form = parse_qs(body.partition(b"&")[0].decode("latin-1")) if body[:8] == b"payload=" else {}
    payload = read_object(form["payload"][0] if form else body)
    if _text(payload, "deployment_status.state") != "success":
        raise Ignored(_NOT_A_SUCCESS)
    return _event(
        commit=_text(payload, "deployment.sha"),
        environment=_text(payload, "deployment_status.environment", "deployment.environment"),
        # The delivery's id is not signed, so only the body can tell one message from another.
        delivery=hashlib.sha256(body).hexdigest(),
        identity=_optional(payload, "deployment.id"),
        at=_time(payload, "deployment_status.created_at", "deployment.created_at"),
    )


def from_gitlab(headers: Mapping[str, str], body: bytes) -> DeployEvent:
    payload = read_object(body)
    is_deploy = headers.get("x-gitlab-event", "Deployment Hook") == "Deployment Hook"
    if not is_deploy or payload.get("object_kind", "deployment") != "deployment":
        raise Ignored(_NOT_A_DEPLOY)
    if _text(payload, "status") != "success":
        raise Ignored(_NOT_A_SUCCESS)
    whole_sha = _COMMIT_IN_URL.search(str(payload.get("commit_url")))
    return _event(
        commit=whole_sha[1] if whole_sha else _text(payload, "sha", "short_sha"),
        environment=_text(payload, "environment"),
        delivery=hashlib.sha256(body).hexdigest(),
        identity=_optional(payload, "deployment_id"),
        at=_time(payload, "status_changed_at"),
    )


def from_standard(headers: Mapping[str, str], body: bytes) -> DeployEvent:
    payload = read_object(body)
    if "object_kind" in payload:
        return from_gitlab(headers, body)
    if not _SUCCESS_TYPE.fullmatch((_optional(payload, "type") or "deploy").lower()):
        raise Ignored("Its type is not deploy.succeeded.")
    state = _optional(payload, "data.status", "data.state", "status", "state")
    if state is not None and state.lower() not in _SUCCESS:
        raise Ignored(_NOT_A_SUCCESS)
    at = _time(payload, "timestamp")
    # An `id` beside `data` names the message, and not the deploy.
    named = _optional(payload, "data.id" if "data" in payload else "id")
    return _event(
        commit=_text(payload, "data.commit", "data.sha", "commit", "sha"),
        environment=_optional(payload, "data.environment", "environment") or "",
        delivery=headers["webhook-id"],
        identity=named or (None if at is None else f"at {at}"),
        at=at,
    )


def _event(
    commit: str, environment: str, delivery: str, identity: str | None, at: float | None
) -> DeployEvent:
    sequence = int(identity) if identity and identity.isdecimal() and len(identity) < 19 else None
    return DeployEvent(commit, environment, delivery, identity or "", sequence, at)


def _text(payload: dict[str, Any], *paths: str) -> str:
    text = _optional(payload, *paths)
    if text is None:
        raise InputError(f"The hook's body has no {paths[0]}.")
    return text


def _optional(payload: dict[str, Any], *paths: str) -> str | None:
    """The first of these fields that is there."""
    for path in paths:
        value: Any = payload
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None and value != "":
            try:
                return _NAME.validate_python(str(value) if type(value) in (int, float) else value)
            except ValidationError:
                raise InputError(f"{path} must be one line of at most 255 characters.") from None
    return None


def _time(payload: dict[str, Any], *paths: str) -> float | None:
    text = _optional(payload, *paths)
    if text is None:
        return None
    try:
        # GitLab writes 2026-04-28 21:50:00 +0200, or ends with UTC.
        moment = _TIME.validate_python(re.sub(r" (?=[+-]\d)| UTC$", "", text))
    except ValidationError:
        raise InputError(f"{paths[0]} must be a time, such as 2026-12-25T09:30:00Z.") from None
    moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    # Every deploy until then would be taken for an older one.
    if moment > datetime.now(UTC) + timedelta(days=1):
        raise InputError(f"{paths[0]} is more than a day ahead. Check the sender's clock.")
    return moment.timestamp()
