"""The checks that a case carries itself."""
