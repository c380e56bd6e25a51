"""Stored results turned into records, comparisons and verdicts."""
