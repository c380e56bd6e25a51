"""Turns benchmarks into planned runs, for the command, the API and the server alike."""
