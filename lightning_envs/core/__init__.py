"""Records, errors, settings and small helpers. Standard library only."""
