"""Batch generation: records → requests → answers → lines of a file."""
