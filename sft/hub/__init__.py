"""Putting a run's model on the Hugging Face Hub. Imports no torch."""
