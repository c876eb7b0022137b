"""Prefect tasks: one step each, with what it reports to Prefect and MLflow."""
