import subprocess
import sys

PROGRAM = """
import sys
from evalq.cli.lazy_imports import defer_sdk_types

defer_sdk_types()
from evalq_core.providers.openai.client import openai

client = openai.OpenAI(api_key="none")
assert "openai.types.responses.response" not in sys.modules
assert "openai.types.chat.completion_list_params" not in sys.modules
assert "openai.types.image" not in sys.modules

from openai.types import Image

assert Image(url="here").url == "here"
assert "Response" in dir(openai.types.responses)
assert not hasattr(openai.types, "Nothing")
assert client.responses.create
"""


def test_the_sdks_models_are_imported_only_for_code_that_asks_for_them():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
