"""One rate limit for each provider and model, shared by every worker."""
