"""The server: HTTP API, deploy hooks and pages."""
