"""`lightning-envs doctor`: check a launch without a model."""
