"""Runs training and scoring in a child process."""
