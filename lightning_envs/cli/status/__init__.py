"""`lightning-envs status`. It imports no torch."""
