"""The `lightning-envs` command."""
