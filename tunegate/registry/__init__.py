"""Versions, aliases, history and their local mirror. The only package that imports MLflow.

`registry.Registry` is the way in: it gives a read-only `Snapshot`, the one `Writer`, and verified folders.
"""
