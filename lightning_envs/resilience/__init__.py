"""Signals, the agreed stop and checkpoints. Knows torch, not Lightning."""
