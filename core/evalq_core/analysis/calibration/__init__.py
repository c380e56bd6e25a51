"""A metric's agreement with people's labels."""
