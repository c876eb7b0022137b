import pytest


@pytest.fixture(scope="session")
def one_migration():
    """Replaces the fixture that prepares MLflow's store, since a machine with a GPU may have no MLflow."""
