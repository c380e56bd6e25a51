"""The producer: the Celery app, its brokers, chords, recovery and schedules."""
