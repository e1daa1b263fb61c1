"""Notice that no rank is getting anywhere, and name the one that the others wait for."""
