"""The openai SDK's client. Import it only to call."""

from collections.abc import Mapping
from typing import Any

import openai

from evalq_core.providers.catalog import AZURE, OPENAI
from evalq_core.providers.sdk import SdkClient


class OpenAIClient(SdkClient):
    package = openai
    maker = OPENAI

    def _build(self, **settings: Any) -> openai.OpenAI:
        sdk = openai.OpenAI(api_key=self._key, **settings)
        if not self._is_ambient:
            sdk.organization = sdk.project = sdk.admin_api_key = None
        return sdk

    def _key_headers(self) -> Mapping[str, Any]:
        endpoint = self._endpoint
        if endpoint.provider is AZURE and endpoint.key_variable != "AZURE_OPENAI_AD_TOKEN":
            return {"Authorization": openai.omit, "api-key": endpoint.key or openai.omit}
        return super()._key_headers()
