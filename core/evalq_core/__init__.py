"""Cases, metrics, providers, statistics and storage. Nothing here knows of a queue."""
