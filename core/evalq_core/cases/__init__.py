"""Datasets: reading them as people save them."""
