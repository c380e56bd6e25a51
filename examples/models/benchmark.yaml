# The recorded answers of four invented models. Run it with `--split-by system`. It needs no key.
name: fares
dataset: answers.csv
metrics: [exact_match]
gate:
  exact_match: {max_drop: 0.05}
