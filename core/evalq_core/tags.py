"""Ids for things that are made by the thousand, and that need only be unique."""

import os
import random

# Each draw from the system lets another thread run, which costs far more than the draw.
_source = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_source.seed)


def new_tag() -> str:
    return f"{_source.getrandbits(64):016x}"
