import gc
import os
import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch
from urllib.parse import unquote

import certifi
import pytest
import stand_ins
import zygote
from hypothesis import settings

import tunegate  # noqa: F401  switches telemetry off before any library is imported
from tunegate.flows.launch import embedded_server
from tunegate.store.home import Home
from tunegate.worker.start import spare_full_collections

for variable in ("TUNEGATE_HOME", "PREFECT_API_URL", "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "TUNEGATE_NOTIFY"):
    os.environ.pop(variable, None)
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"  # or a CPU that has bf16 would train in it, and not as exactly

spare_full_collections()
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")
_LONGEST = [
    *("test_workers", "test_up", "test_demo", "test_kills", "test_without_labels", "test_tutorial", "first_run"),
    *(
        "test_takeover",
        "test_servers",
        "test_crashes",
        "test_loop",
        "test_compose",
        "test_chains",
        "test_install",
        "test_full_models",
    ),
    *("test_training", "test_deployments", "test_full_training", "test_releases", "test_full_model_chains"),
]


def pytest_configure(config):
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    folder = TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    _trust_one_certificate(Path(folder.name))


def _trust_one_certificate(folder):
    """Prefect reads all that it trusts for each client, which takes a tenth of a run here, and no test uses TLS."""
    first = re.search(r"(?s)-----BEGIN.*?END CERTIFICATE-----", Path(certifi.where()).read_text())[0]
    (folder / "trusted.pem").write_text(first)
    os.environ["PREFECT_API_SSL_CERT_FILE"] = str(folder / "trusted.pem")


def _group(item):
    """One process takes a whole file, or all the tests that share the first run, which is then made once."""
    return "first_run" if "first_run" in item.fixturenames else item.path.stem


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The longest groups start first, so that none is left to run alone at the end."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group(item)))
    items.sort(key=lambda item: [*_LONGEST, _group(item)].index(_group(item)))


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Each training collects garbage, and would walk through all that earlier tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def one_migration(tmp_path_factory):
    """MLflow takes seconds to create its tables, so new stores in this process are copies of one empty store."""
    from mlflow import MlflowClient

    empty = tmp_path_factory.mktemp("empty") / "mlflow.db"

    def client(uri, **options):
        database = Path(unquote(uri.removeprefix("sqlite:///")))
        if uri.startswith("sqlite:") and not database.exists():
            if not empty.exists():
                MlflowClient(f"sqlite:///{empty}")
            shutil.copy(empty, database)
        return MlflowClient(uri, **options)

    with patch("tunegate.registry.connection.MlflowClient", client):
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    import tiny

    return tiny.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    import tiny

    return tiny.save_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def prefect_url(tmp_path_factory):
    with embedded_server(Home(tmp_path_factory.mktemp("prefect"), "shared")) as url:
        yield url


@pytest.fixture
def on_shared_prefect(prefect_url, monkeypatch):
    """One server for many tests, as each embedded start takes ten seconds."""
    monkeypatch.setenv("PREFECT_API_URL", prefect_url)


@pytest.fixture(scope="session")
def zygote_address():
    with zygote.running() as address:
        yield address


@pytest.fixture
def quick_workers(zygote_address):
    with zygote.in_use(zygote_address):
        yield


@pytest.fixture
def quick_workers_elsewhere(quick_workers, monkeypatch):
    """Also for the runs that a command or Prefect starts."""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(str(Path(__file__).parent / each) for each in ("site", ".")))


@pytest.fixture
def inbox(monkeypatch):
    """The notifications that are sent to TUNEGATE_NOTIFY."""
    messages = []
    with stand_ins.serving(stand_ins.webhook(messages)) as url:
        monkeypatch.setenv("TUNEGATE_NOTIFY", url.replace("http", "json"))
        yield messages


@pytest.fixture
def point_hub_at(monkeypatch, tmp_path):
    from huggingface_hub import HfFileSystem, constants

    def point(url):
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        monkeypatch.setattr("datasets.config.HF_ENDPOINT", url)
        monkeypatch.setenv("HF_TOKEN", "")
        HfFileSystem.clear_instance_cache()

    return point


@pytest.fixture
def project(tmp_path, tiny_model):
    from projects import Project

    return Project.create(tmp_path, tiny_model)


@pytest.fixture
def classifying(project, tiny_encoder):
    """The project as one that trains a classifier."""
    project.set(method="classify", model=tiny_encoder, data="{source: data}", train=None)
    return project


@pytest.fixture
def writing(project):
    """The project as one that pretrains."""
    import tiny

    project.write("text.txt", tiny.prose(4000))
    model = "{width: 32, layers: 2, heads: 2, context: 32, vocab_size: 320}"
    project.set(method="pretrain", model=model, data="{source: text.txt}", train="{max_steps: 12, batch_size: 8}")
    return project


@pytest.fixture(scope="session")
def picture_parts(tmp_path_factory):
    pytest.importorskip("diffusers", reason="it takes the extra [diffusion]")
    import tiny_pictures

    return tiny_pictures.save_parts(tmp_path_factory.mktemp("parts"))


@pytest.fixture
def drawing(project, picture_parts):
    """The project as one that trains a diffusion model on pixels."""
    import tiny_pictures

    tiny_pictures.write_folder(project.root / "images", 60)
    model = f"{{width: 32, layers: 2, heads: 2, context: 8, text_encoder: {picture_parts / 'encoder'}}}"
    train = "{max_steps: 12, epochs: 99, batch_size: 8, samples: false}"
    project.set(method="diffusion", model=model, data="{source: images}", train=train)
    return project
