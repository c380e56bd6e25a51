"""The `evalq` command. Each command imports what it needs when it runs, so that help is quick."""

import gc
import sys
from typing import NoReturn

# Most of what a command allocates is modules, which never become garbage.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000


def main() -> NoReturn:
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    from evalq.cli.app import execute
    from evalq.cli.console import Console
    from evalq.cli.lazy_imports import defer_sdk_types

    defer_sdk_types()
    status = execute(sys.argv[1:], Console())
    # Spares the interpreter from collecting every module on its way out.
    gc.freeze()
    sys.exit(status)
