"""Recognises how a row is laid out, and converts it into a record."""
