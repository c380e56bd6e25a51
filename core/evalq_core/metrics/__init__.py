"""Metrics turn a case and an answer into a score or a skip."""
