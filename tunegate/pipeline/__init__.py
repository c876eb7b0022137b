"""What the steps of a run do: erase, fingerprint, skip, prepare, screen, train, decide and clean up."""
