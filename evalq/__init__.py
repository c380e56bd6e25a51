"""Benchmarks for LLM applications, run on a task queue."""
