# Scores the answers recorded for prompt v1. Needs no key.
name: support
dataset: v1.jsonl
prompt_version: v1
embedder: local/Xenova/all-MiniLM-L6-v2
metrics: [similarity, token_f1]
slices: [language]
