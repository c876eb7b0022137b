"""Families beyond Llama, from the data to the endpoint."""

import pytest
import tiny
from endpoints import FRUIT, Reference, endpoint
from safetensors.torch import load_file

from tunegate.registry.version import VersionFolder

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("architecture", ["gemma3", "qwen3_5", "lfm2"])
def test_it_trains_on_the_fused_path_and_is_served(project, architecture, on_shared_prefect, quick_workers):
    save = tiny.save_model if architecture in tiny.ARCHITECTURES else tiny.save_multimodal
    project.set(model=save(project.root / "base", architecture))
    outcome = project.run()
    assert outcome.outcome == "promoted", outcome.reasons
    assert VersionFolder(outcome.path).report().training.computation.startswith("fused")
    assert not [name for name in load_file(outcome.path / "adapter_model.safetensors") if "vis" in name]
    with endpoint(project) as served:
        assert served.say() == Reference(project, 1).write(FRUIT, 5)[0] == "fruit"
    assert "error" not in project.json("export", "--format", "merged", "--out", str(project.root / "merged"))
