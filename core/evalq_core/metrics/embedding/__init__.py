"""Metrics that compare embeddings."""
