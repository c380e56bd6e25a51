"""evalq against Ragas, Inspect and pydantic-evals, on the same work."""
