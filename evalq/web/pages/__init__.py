"""The pages of `evalq serve`, and the same views as one file for `export --format html`."""
