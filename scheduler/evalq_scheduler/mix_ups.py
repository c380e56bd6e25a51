"""Settings that are valid as written, but were probably meant as something else."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from evalq_core.errors import InputError
from evalq_core.providers.prices import is_priced
from evalq_core.spec.model import LOCAL_PREFIX, ModelSpec
from evalq_core.spec.target import ModelTarget
from evalq_core.spec.template import FIELDS, METADATA, placeholders

_PATH_START = re.compile(r"(\.\.?|~|[A-Za-z]:)?[/\\]")


def prompt_warnings(target: ModelTarget, folder: str | None) -> Iterator[str]:
    names = sorted(placeholders(target.system))
    if unfilled := [f"{{{n}}}" for n in names if n in FIELDS or n.startswith(METADATA)]:
        yield (
            f"The system prompt is sent as it is, with {', '.join(unfilled)} not filled in. "
            "Placeholders belong in `template`."
        )
    name = (target.system or "").strip()
    if _exists(Path.is_file, name, folder):
        yield (
            f"The system prompt is the name of the file {name}, and the model gets that name. "
            "To send the file's text, write `system_file` in the benchmark file."
        )


def refuse_a_bare_path(model: ModelSpec, folder: str | None) -> None:
    """A server may name its models by paths, and a folder may be named after a known model."""
    name = model.model
    if model.is_local or model.base_url:
        return
    is_folder = _exists(Path.is_dir, name, folder)
    if _PATH_START.match(name) or (is_folder and not is_priced(model)):
        raise InputError(
            f"The model {name} is a path, and would be asked of the provider. To run it on this "
            f"machine, write {LOCAL_PREFIX}{name}. If a server knows it by that name, give its "
            "`base_url`."
        )


def _exists(test: Callable[[Path], bool], name: str, folder: str | None) -> bool:
    """In the current folder or the benchmark's. A prompt can be too long to be a path."""
    path = Path(name.replace("\\", "/"))
    try:
        return test(path) or test(Path(folder or "") / path)
    except (OSError, ValueError):
        return False
