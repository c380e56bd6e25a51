# Copy to .github/workflows/evalq.yml. In the repository's settings, add the secret OPENAI_API_KEY,
# and the variable EVALQ_GIT_URL: https://HOST/OWNER/evalq.git@TAG
name: evalq

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

env:
  BENCHMARK: evals/support.yaml

jobs:
  benchmark:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      - name: Install evalq
        env:
          EVALQ_GIT_URL: ${{ vars.EVALQ_GIT_URL }}
        run: pip install "evalq[local] @ git+${EVALQ_GIT_URL:?set this variable}"

      # Finds the newest archive that main saved. A pull request can read it, and not replace it.
      - uses: actions/cache/restore@v4
        with:
          path: baseline.evalq
          key: evalq-baseline-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: evalq-baseline-

      - name: Pin the baseline
        run: |
          if [ -f baseline.evalq ]; then
            evalq import baseline.evalq --baseline
          fi

      - name: Run the benchmark
        env:
          OPENAI_API_KEY: ${{ secrets.OPENAI_API_KEY }}
        run: |
          status=0
          evalq run "$BENCHMARK" || status=$?
          # 3 is a run with too many errors, which is worth a report too.
          if [ "$status" = 0 ] || [ "$status" = 3 ]; then
            evalq export latest --format markdown >> "$GITHUB_STEP_SUMMARY"
            evalq export latest --format junit > evalq-junit.xml
            evalq export latest --format html > evalq-report.html
          fi
          exit "$status"

      # What was merged is the baseline from now on, whatever the gate says of it.
      - name: Archive the run
        if: github.event_name == 'push'
        run: evalq export latest --format archive > baseline.evalq

      - uses: actions/cache/save@v4
        if: github.event_name == 'push'
        with:
          path: baseline.evalq
          key: evalq-baseline-${{ github.run_id }}-${{ github.run_attempt }}

      - name: Gate
        run: evalq gate latest --group

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: evalq
          path: |
            evalq-junit.xml
            evalq-report.html
