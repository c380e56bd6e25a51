"""Puts off the import of openai's typed models, which evalq never uses: it reads replies as JSON.

They are hundreds of modules, and a quarter of the time to a run's first call. Only the command
does this. A program that imports evalq keeps its import system as it was.
"""

import re
import sys
import threading
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# Each of these does nothing but import names from its own modules.
_PACKAGES = {
    f"openai.types{part}" for part in ("", ".chat", ".responses", ".shared", ".shared_params")
}
_IMPORT = re.compile(r"^from (\.\w+) import (\([^)]*\)|.*)", re.MULTILINE)


def defer_sdk_types() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _PACKAGES else None
        if spec is not None and type(spec.loader) is SourceFileLoader:
            spec.loader = _LazyLoader(name, spec.loader.path)
            return spec
        return None


class _LazyLoader(SourceFileLoader):
    """Imports a package's name when it is asked for: from its own module, or by running them all.

    importlib's LazyLoader would run the package as soon as one of its modules is imported.
    """

    def exec_module(self, module: ModuleType) -> None:
        run, names, this_thread = super().exec_module, vars(module), threading.local()
        homes = _homes_in(self.get_source(self.name) or "")

        def load() -> None:
            # Threads may run it side by side, where a lock could deadlock with those of imports.
            if not getattr(this_thread, "has_begun", False):
                this_thread.has_begun = True
                run(module)

        def get(name: str) -> Any:
            if name in homes:
                return getattr(import_module(homes[name], self.name), name)
            if PathFinder.find_spec(name, module.__path__) and not name.startswith("_"):
                return import_module(f".{name}", self.name)
            load()
            if name not in names:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return names[name]

        def list_names() -> list[str]:
            load()
            return list(names)

        names.update(__getattr__=get, __dir__=list_names)


def _homes_in(source: str) -> dict[str, str]:
    """The module of each name that a package imports from one of its own, under that name."""
    return {
        words[0]: home
        for home, listed in _IMPORT.findall(source)
        for words in map(str.split, listed.strip("()").split(","))
        if words and words[0] == words[-1]
    }
