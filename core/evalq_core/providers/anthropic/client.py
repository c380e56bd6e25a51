"""The anthropic SDK's client. Import it only to call."""

from collections.abc import Mapping
from typing import Any

import anthropic

from evalq_core.providers.catalog import ANTHROPIC
from evalq_core.providers.sdk import SdkClient


class AnthropicClient(SdkClient):
    package = anthropic
    maker = ANTHROPIC

    def _build(self, **settings: Any) -> anthropic.Anthropic:
        # With a key given, the SDK looks for no other credential.
        return anthropic.Anthropic(api_key=self._key, **settings)

    def _key_headers(self) -> Mapping[str, Any]:
        """The SDK sends a key as a Bearer. Many gateways know only the older header."""
        is_key = self._endpoint.key and self._endpoint.key_variable != "ANTHROPIC_AUTH_TOKEN"
        return {**super()._key_headers(), **({"X-Api-Key": self._key} if is_key else {})}


def supported(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema with its bounds moved into descriptions, since the API refuses them."""
    return anthropic.transform_schema(schema)
