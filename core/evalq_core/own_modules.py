"""Finds the user's own modules that some code imports, by reading and never by importing."""

import ast
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

_EVALQ = {"evalq", "evalq_core", "evalq_scheduler", "evalq_workers"}


class OwnModules:
    """The files of the modules that were added, and of those that they import in turn.

    A module is the user's own if it is in the same package as `home`, or is not installed.
    """

    def __init__(self, home: str) -> None:
        self.files: dict[str, Path] = {}
        self._package = home.partition(".")[0]
        file = getattr(sys.modules.get(home), "__file__", None)
        folders = Path(file).parents[: home.count(".") + 2] if file else [Path.cwd()]
        # For a function that puts its folder on the path only when it runs.
        self._other_roots = [str(folder / "src") for folder in folders]

    def is_own(self, name: str) -> bool:
        return self._file_of(name) is not None

    def add(self, name: str) -> None:
        pending = [name]
        while pending:
            name = pending.pop()
            if name in self.files or (file := self._file_of(name)) is None:
                continue
            self.files[name] = file
            package = name if file.stem == "__init__" else name.rpartition(".")[0]
            with suppress(OSError, SyntaxError, ValueError):
                pending += self._imported_by(ast.walk(ast.parse(file.read_bytes())), package)

    def add_imports(self, nodes: Iterable[ast.AST], package: str | None) -> None:
        for name in self._imported_by(nodes, package):
            self.add(name)

    def _imported_by(self, nodes: Iterable[ast.AST], package: str | None) -> Iterator[str]:
        for node in nodes:
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    written = "." * node.level + (node.module or "")
                    base = importlib.util.resolve_name(written, package)
                    for alias in node.names:
                        submodule = f"{base}.{alias.name}"
                        yield submodule if self.is_own(submodule) else base

    def _file_of(self, name: str) -> Path | None:
        top, *rest = name.split(".")
        if top in _EVALQ or top in sys.stdlib_module_names or top == "__main__":
            return None
        origin, folders = self._locate(top)
        for part in rest:
            stems = [Path(folder, part) for folder in folders]
            files = (f for stem in stems for f in (stem / "__init__.py", stem.with_suffix(".py")))
            origin = next((str(file) for file in files if file.is_file()), None)
            folders = [str(stem) for stem in stems if stem.is_dir()]
        if origin is None or not origin.endswith(".py"):
            return None
        file = Path(origin).resolve()
        is_installed = any(file.is_relative_to(folder) for folder in _library_folders())
        return file if top == self._package or not is_installed else None

    def _locate(self, top: str) -> tuple[str | None, Sequence[str]]:
        try:
            spec = importlib.util.find_spec(top) or PathFinder.find_spec(top, self._other_roots)
        except (ImportError, ValueError):
            spec = None
        return (spec.origin, list(spec.submodule_search_locations or ())) if spec else (None, [])


@cache
def _library_folders() -> list[Path]:
    own = [sysconfig.get_path("purelib"), sysconfig.get_path("platlib"), site.getusersitepackages()]
    others = [folder for folder in sys.path if Path(folder).name.endswith("-packages")]
    return [Path(folder).resolve() for folder in own + others]
