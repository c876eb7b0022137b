"""pipelines.yaml: its schema, and how it is read."""
