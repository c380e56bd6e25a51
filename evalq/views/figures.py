def count(n, noun):
    return f"{n:,} {noun}{'s' * (n != 1)}"


def money(x):
    return "unknown" if x is None else f"${x:.4f}"


def duration(x):
    return f"{x:.0f} s"


def run_label(*parts):
    return ", ".join(p for p in parts if p)
