"""Checks of the machine that a run is about to use."""
