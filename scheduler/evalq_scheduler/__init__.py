"""The producer: planning, chords, recovery and triggers."""
