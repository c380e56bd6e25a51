"""A run as a file: tables, reports for CI, and archives."""
