"""Where a model is served, and which key may be sent there. Nothing here imports the SDK."""

import re
from dataclasses import dataclass, field

from evalq_core.spec.address import check_address, is_loopback

_SENDABLE_KEY = re.compile(r"[!-~]+")


@dataclass(frozen=True, slots=True)
class Endpoint:
    """A model's address and key. `key_variable` is None when no key is meant for the address."""

    provider: str  # As the price tables name it.
    base_url: str
    url_variable: str
    key_variable: str | None
    key: str = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)  # Scrubbed from all that the provider says.
    needs_key: bool
    is_official: bool  # The provider's own service, and no proxy or copy of it.
    ambient: bool  # The SDK's own variables apply: organisation, project, custom headers.

    @property
    def url_settings(self) -> str:
        return f"`base_url` or {self.url_variable}"

    def problem(self) -> str | None:
        """Why no request can be sent from this process, with the fix."""
        try:
            check_address(self.base_url)
        except ValueError as error:
            return f"{self.url_variable} {error}"
        if self.key and not _SENDABLE_KEY.fullmatch(self.key):
            return f"{self.key_variable} holds a space or a character that no key has. Set it anew."
        if self.key or not self.needs_key or (self.ambient and is_loopback(self.base_url)):
            return None
        return (
            f"{self.key_variable} is not set, and {self.base_url} needs a key. Set it in the "
            "environment or in a .env file, wherever the calls are made."
        )
