"""Prefect tasks: one for each step, with what it reports to Prefect and MLflow."""
