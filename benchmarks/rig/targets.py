"""Measured figures beside their targets, as a Markdown table."""

import os
import platform
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    """`met` is None for a figure that has no target."""

    name: str
    measured: str
    target: str = ""
    met: bool | None = None


def at_most(name, value, limit, form):
    return Figure(name, form.format(value), f"at most {form.format(limit)}", value <= limit)


def at_least(name, value, limit, form):
    return Figure(name, form.format(value), f"at least {form.format(limit)}", value >= limit)


def under(name, value, limit, form):
    return Figure(name, form.format(value), f"under {form.format(limit)}", value < limit)


def print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*cells):
    print_row(*cells)
    print("|---" * len(cells) + "|")


def print_figures(figures):
    """Prints each as it comes, and says whether every target was met."""
    print_header("Figure", "Measured", "Target", "Met")
    all_met = True
    for figure in figures:
        verdict = {None: "", True: "yes", False: "**no**"}[figure.met]
        print_row(figure.name, figure.measured, figure.target, verdict)
        all_met &= figure.met is not False
    return all_met


def machine():
    cores, load = len(os.sched_getaffinity(0)), os.getloadavg()[0]
    return f"{cores} cores, Python {platform.python_version()}, load {load:.1f} at the start"
