"""Reads a benchmark, from its file or from Python values, into a spec."""
