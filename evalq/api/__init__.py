"""The Python API, whose public names are those of the `evalq` package."""
