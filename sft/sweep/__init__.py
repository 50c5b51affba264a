"""A grid of training runs that share an engine, and their ranking."""
