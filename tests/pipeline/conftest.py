import shutil

import pytest
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache
from projects import Project


@pytest.fixture(scope="session")
def first_run(tmp_path_factory, tiny_model):
    """A project whose first run, on embedded servers, made version 1 the champion. Tests must not change it."""
    project = Project.create(tmp_path_factory.mktemp("first run 100%"), tiny_model)
    for own in ("flows/__init__.py", "tasks.py", "uvicorn.py", "torch.py"):
        project.write(own, "raise SystemExit('a file of the user was imported')")
    return project, project.cli("run", "topics")


@pytest.fixture
def promoted(first_run, tmp_path, on_shared_prefect, quick_workers):
    """A copy of that project, to change at will."""
    project, result = first_run
    assert result.returncode == 0, result.stderr
    _artifact_repos_cache.clear()  # MLflow remembers each run's folder by its id, which the copies share
    yield Project(shutil.copytree(project.root, tmp_path / "copy"))
    _artifact_repos_cache.clear()
