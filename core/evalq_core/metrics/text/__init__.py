"""Free metrics that compare texts, numbers, JSON and passages."""
