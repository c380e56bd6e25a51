"""Exit statuses, which scripts rely on. 0 is success, and 1 a failed gate."""

BAD_INPUT = 2
UNTRUSTWORTHY = 3
INTERRUPTED = 130
