"""The database, which is the one source of truth."""
