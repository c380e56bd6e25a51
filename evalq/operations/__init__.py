"""Keeping a deployment running: the doctor, health checks and Flower."""
