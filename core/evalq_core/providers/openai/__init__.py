"""The adapter for OpenAI, and for the servers that copy its API."""
