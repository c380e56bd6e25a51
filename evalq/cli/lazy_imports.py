"""Puts off the import of the SDKs' typed models, which evalq never uses: it reads replies as JSON.

They are hundreds of modules, and a quarter of the time to a run's first call. Only the command
does this. A program that imports evalq keeps its import system as it was.
"""

import sys
import threading
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# Each of these does nothing but import names from its own modules.
_PACKAGES = {"openai.types", "openai.types.responses"}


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
    """Runs a package when one of its names is first asked for.

    importlib's LazyLoader would also run it when one of its modules is imported.
    """

    def exec_module(self, module: ModuleType) -> None:
        run, names, this_thread = super().exec_module, vars(module), threading.local()

        def load() -> None:
            # Threads may run it side by side, where a lock could deadlock with those of imports.
            if not getattr(this_thread, "has_begun", False):
                this_thread.has_begun = True
                run(module)

        def get(name: str) -> Any:
            load()
            if name not in names:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return names[name]

        def list_names() -> list[str]:
            load()
            return list(names)

        names.update(__getattr__=get, __dir__=list_names)
