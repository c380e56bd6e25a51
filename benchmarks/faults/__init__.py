"""Breaks a cluster in every way that it promises to survive, and checks the books afterwards."""
