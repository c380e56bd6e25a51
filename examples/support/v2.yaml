# Scores the answers recorded for prompt v2. Needs no key.
name: support
dataset: v2.jsonl
prompt_version: v2
embedder: local/Xenova/all-MiniLM-L6-v2
metrics: [similarity, token_f1]
slices: [language]
