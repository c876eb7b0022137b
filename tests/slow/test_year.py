import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from projects import support_rows

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).parents[2] / "benchmarks/year.py"


@pytest.mark.parametrize("model", [[], ["--stand-in"]], ids=["real", "stand-in"])
def test_the_year_is_played_on_any_two_files(tmp_path, model):
    rows = [{"text": row["prompt"], "category": row["completion"]} for row in support_rows()]
    files = [tiny.write_csv(tmp_path / "train.csv", rows[:280]), tiny.write_csv(tmp_path / "test.csv", rows[280:])]
    done = subprocess.run(
        [sys.executable, SCRIPT, *files, *model, "--seeds", "2", "--json"], capture_output=True, check=True
    )
    found = json.loads(done.stdout)
    assert list(found) == ["default", "refresh", "no_wait", "always_ship", "better_mean"]
    assert list(found["default"]) == ["behind", "promotions", "drops", "weak_shipped", "frozen_years_with_promotion"]
    assert found["always_ship"]["promotions"] > found["refresh"]["promotions"] >= found["default"]["promotions"]
    assert found["default"]["frozen_years_with_promotion"] < found["always_ship"]["frozen_years_with_promotion"] == 1
