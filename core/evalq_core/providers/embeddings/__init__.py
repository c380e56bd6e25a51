"""Embedders, and the requests that fetch vectors from a provider."""
