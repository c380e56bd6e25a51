"""The proofs that hooks come with, and the one that goes out with a verdict."""

import hmac
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime

from standardwebhooks import Webhook, WebhookVerificationError
from standardwebhooks.webhooks import EmptyWebhookSecretError

from evalq.web.access import same_secret

_SHORTEST_KEY_TEXT = 8


def proves_github(secret: str, headers: Mapping[str, str], body: bytes) -> bool:
    expected = "sha256=" + hmac.new(secret.encode(), body, "sha256").hexdigest()
    return same_secret(headers.get("x-hub-signature-256", ""), expected)


def proves_gitlab(secret: str, headers: Mapping[str, str], body: bytes) -> bool:
    token = headers.get("x-gitlab-token", "")
    return same_secret(token, secret) or proves_standard(secret, headers, body)


def proves_standard(secret: str, headers: Mapping[str, str], body: bytes) -> bool:
    for signer in _signers(secret):
        with suppress(WebhookVerificationError):
            signer.verify(body, dict(headers), json_parse=False)
            return True
    return False


def standard_headers(secret: str | None, message_id: str, body: str) -> dict[str, str]:
    now = datetime.now(UTC)
    headers = {"webhook-id": message_id, "webhook-timestamp": str(int(now.timestamp()))}
    if secret is not None:
        signatures = (signer.sign(message_id, now, body) for signer in _signers(secret))
        headers["webhook-signature"] = " ".join(signatures)
    return headers


def _signers(secret: str) -> list[Webhook]:
    """The standard's libraries read any secret as base64, while `openssl` takes it as it is."""
    signers = [Webhook(secret.encode())]
    # Decoding skips punctuation, and must not leave a key that could be guessed.
    if sum(map(str.isalnum, secret.removeprefix("whsec_"))) >= min(len(secret), _SHORTEST_KEY_TEXT):
        with suppress(ValueError, EmptyWebhookSecretError):
            signers.insert(0, Webhook(secret))
    return signers
