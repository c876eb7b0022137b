"""Runs and model versions in MLflow. No other package imports MLflow."""
