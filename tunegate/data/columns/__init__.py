"""Decides what each column of a table is: a part of the record, a mark on it, or nothing."""
