"""Batch scripts for Slurm, and what they run on each node."""
