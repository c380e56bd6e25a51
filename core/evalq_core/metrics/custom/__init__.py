"""Users' own functions and classes as metrics."""
