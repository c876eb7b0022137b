import os

import pytest
from hypothesis import settings

import tunegate  # noqa: F401  switches telemetry off before any library is imported

for variable in ("TUNEGATE_HOME", "PREFECT_API_URL", "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
    os.environ.pop(variable, None)
os.environ["CUDA_VISIBLE_DEVICES"] = ""

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    import tiny

    return tiny.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def project(tmp_path, tiny_model):
    from projects import Project

    return Project.create(tmp_path, tiny_model)
