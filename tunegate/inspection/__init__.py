"""What the commands do that measure a pipeline and change nothing: evaluate, audit, diff and probe."""
