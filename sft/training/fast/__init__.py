"""Quicker ways to take the same training step. Nothing else depends on how they work."""
