"""Calls to models, remote and local."""
