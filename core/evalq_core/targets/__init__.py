"""What is being measured: a model, an HTTP endpoint or a Python function."""
