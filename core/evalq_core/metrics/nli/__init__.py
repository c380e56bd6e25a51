"""Metrics that use a local natural language inference (NLI) model."""
