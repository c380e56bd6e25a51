"""What the speed benchmarks share: the work, the set-ups, the stopwatch and the verdicts."""
