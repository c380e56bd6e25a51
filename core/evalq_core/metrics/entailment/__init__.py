"""What the metrics that use a local NLI model share."""
