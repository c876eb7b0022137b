"""Readers for file formats. Each turns a file into sheets of rows, and changes no value."""
