"""What workers and the producer write while a run is under way."""
