"""The server's data: stored benchmarks, deploys, verdicts and the outbox."""
