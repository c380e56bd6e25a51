"""The Celery tasks and the pools that run them."""
