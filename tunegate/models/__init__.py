"""Base models: which one exactly, whether it fits, and loading it."""
