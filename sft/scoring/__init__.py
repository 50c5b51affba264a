"""Score functions. Imports no torch."""
