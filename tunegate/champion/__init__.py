"""Versions of a model, and the local mirror that programs load them from."""
