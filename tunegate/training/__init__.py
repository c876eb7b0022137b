"""The parts of a training loop that every method shares."""
