"""Losses and answers of many examples at once, equal to computing them one by one."""
