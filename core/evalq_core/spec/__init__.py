"""What a benchmark asks for, and how its file is read."""
