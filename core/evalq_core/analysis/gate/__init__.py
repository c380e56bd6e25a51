"""The gate: whether a run may ship."""
