"""Expands a benchmark's `target` or `targets` into a flat list, with prompt files read."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from evalq_core.errors import InputError
from evalq_core.jsontext import to_json
from evalq_core.loading.problems import Keys, Origin, explain
from evalq_core.loading.shapes import Shape
from evalq_core.loading.yaml_file import read_text
from evalq_core.spec.target import PythonTarget, TargetSpec

MAX_TARGETS = 100

_FILE_KEYS = {"system_file": "system", "template_file": "template"}
LOADER_KEYS = ("models", "prompts", *_FILE_KEYS)
_FILE_NAME = re.compile(r"\S+\.(txt|md|j2|jinja2?|prompt)")


@dataclass(frozen=True)
class _Entry:
    """Some of a target's settings, and where each of them was written."""

    at: Keys
    settings: dict[str, Any]
    places: dict[Any, Keys]

    def __or__(self, other: "_Entry") -> "_Entry":
        return _Entry(self.at, self.settings | other.settings, self.places | other.places)

    def written_at(self, keys: Keys) -> Keys:
        if keys and keys[0] in self.places:
            return (*self.places[keys[0]], *keys[1:])
        return (*self.at, *keys)


def read_targets(value: Any, at: Keys, base: Path, origin: Origin) -> list[TargetSpec]:
    reader = _Reader(base, origin)
    targets: list[TargetSpec] = []
    for place, item in listed(value, at):
        for target in reader.targets(item, place):
            if len(targets) == MAX_TARGETS:
                raise origin.error(at, f"a benchmark may have {MAX_TARGETS} targets at most.")
            targets.append(target)
    return targets


def listed(value: Any, at: Keys) -> list[tuple[Keys, Any]]:
    """The items of a list with their places. A single item needs no brackets."""
    if isinstance(value, list | tuple):
        return [((*at, index), item) for index, item in enumerate(value)]
    return [(at, value)]


@cache
def _adapter() -> TypeAdapter[TargetSpec]:
    return TypeAdapter(TargetSpec)


@dataclass(frozen=True)
class _Reader:
    base: Path
    origin: Origin

    def targets(self, value: Any, at: Keys) -> Iterator[TargetSpec]:
        if isinstance(value, str) and value.startswith(("http://", "https://")):
            value = {"url": value}
        if not isinstance(value, Mapping):
            yield self._validated(value, _Entry(at, {}, {}))
            return
        shared = self._entry({k: v for k, v in value.items() if k not in ("models", "prompts")}, at)
        for model, prompt in product(self._models(value, at), self._prompts(value, at)):
            entry = shared | model | prompt
            target = self._validated(entry.settings, entry)
            yield from _for_each_option(target) if isinstance(target, PythonTarget) else [target]

    def _validated(self, value: Any, entry: _Entry) -> TargetSpec:
        shape = Shape.of(TargetSpec)
        try:
            return _adapter().validate_python(shape.settle(value))
        except ValidationError as error:
            is_application = "url" in entry.settings or "python" in entry.settings
            more_keys = () if is_application else LOADER_KEYS
            raise explain(error, shape, self.origin, entry.written_at, more_keys) from None

    def _models(self, target: Mapping[str, Any], at: Keys) -> list[_Entry]:
        if "models" not in target:
            return [_Entry(at, {}, {})]
        at = (*at, "models")
        if "model" in target:
            raise self.origin.error(at, "give `model` or `models`, not both.")
        if not target["models"]:
            raise self.origin.error(at, "`models` is empty. List at least one.")
        return [
            self._entry(model if isinstance(model, Mapping) else {"model": model}, place)
            for place, model in listed(target["models"], at)
        ]

    def _prompts(self, target: Mapping[str, Any], at: Keys) -> list[_Entry]:
        if "prompts" not in target:
            return [_Entry(at, {}, {})]
        at, prompts = (*at, "prompts"), target["prompts"]
        if not prompts:
            raise self.origin.error(at, "`prompts` is empty. List at least one.")
        if isinstance(prompts, Mapping):
            return [self._labelled(label, prompts[label], (*at, label)) for label in prompts]
        entries = []
        for place, prompt in listed(prompts, at):
            if not isinstance(prompt, Mapping) or "prompt_version" not in prompt:
                problem = "label each prompt, as in `prompts: {v1: {system_file: v1.txt}}`."
                raise self.origin.error(place, problem)
            entries.append(self._entry(prompt, place))
        return entries

    def _labelled(self, label: str, prompt: Any, at: Keys) -> _Entry:
        if label in ("system", "template", "prompt_version", *_FILE_KEYS):
            raise self.origin.error(at, f"put `{label}` under a label, as in `v1: {{{label}: …}}`.")
        if isinstance(prompt, str) and _FILE_NAME.fullmatch(prompt):
            raise self.origin.error(at, "this looks like a file. Write `{system_file: PATH}`.")
        settings = prompt if isinstance(prompt, Mapping) else {"system": prompt}
        return self._entry({"prompt_version": label, **settings}, at)

    def _entry(self, given: Mapping[str, Any], at: Keys) -> _Entry:
        entry = _Entry(at, {}, {})
        for key, value in given.items():
            name = _FILE_KEYS.get(key, key)
            place = entry.places[name] = (*at, key)
            if name != key and name in given:
                raise self.origin.error(place, f"give `{name}` or `{key}`, not both.")
            entry.settings[name] = value if name == key else self._prompt_file(value, place)
        return entry

    def _prompt_file(self, value: Any, at: Keys) -> str:
        path = path_at(value, at, self.base, self.origin)
        try:
            # Editors end a file with a newline that is no part of the prompt.
            return read_text(path).removesuffix("\n")
        except InputError as error:
            raise self.origin.error(at, str(error)) from None


def _for_each_option(target: PythonTarget) -> Iterator[PythonTarget]:
    """A list gives an option several values. Each combination is a target, named for them."""
    choices = {
        name: value if isinstance(value, list) and value else [value]
        for name, value in target.options.items()
    }
    for values in product(*choices.values()):
        options = dict(zip(choices, values, strict=True))
        varied = ", ".join(
            f"{name}={value if isinstance(value, str) else to_json(value)}"
            for name, value in options.items()
            if len(choices[name]) > 1
        )
        name = f"{target.label} ({varied})" if varied else target.name
        yield target.model_copy(update={"options": options, "name": name})


def path_at(value: Any, at: Keys, base: Path, origin: Origin) -> Path:
    """A path that a benchmark names, which may have been typed on Windows."""
    name = Shape.of(str).settle(value)
    if not isinstance(name, str | Path) or not str(name).isprintable() or not str(name).strip():
        raise origin.error(at, f"`{at[-1]}` must be the path of a file.")
    written = str(name).replace("\\", "/")
    return Path.home() / written[2:] if written.startswith("~/") else base / written
