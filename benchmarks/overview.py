"""How long the overview takes to open in a browser, for made-up pipelines in a real registry. It needs Chromium."""

import argparse
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest.mock import patch

import workloads
from mlflow.entities import Param
from playwright.sync_api import sync_playwright

from tunegate.registry import tags
from tunegate.registry.connection import connect, experiment_id
from tunegate.registry.history import GATE, Decision
from tunegate.registry.store import Store
from tunegate.registry.version import Gain, GateResult
from tunegate.store.home import Home


def make_up(home: Home, versions: int, draw: random.Random) -> None:
    """A version a week, of which about a third are promoted."""
    client, registry, champion, accuracy = connect(home), Store(home), None, 0.6
    registry.require_writable(with_challenger=False)
    run, decisions = client.create_run(experiment_id(client, home)).info.run_id, []
    for number in range(1, versions + 1):
        gain, rows, at = (
            draw.gauss(0.01, 0.015),
            100 + 5 * number,
            datetime.now(UTC) - timedelta(weeks=versions - number),
        )
        is_promoted = gain > 0.018 or not champion
        result = GateResult(
            gate="",
            run_id=run,
            reasons=["these figures are made up"],
            metrics={"candidate": {"accuracy": accuracy + gain}, "champion": {"accuracy": accuracy}},
            baseline=champion,
            gains={"accuracy": Gain(value=gain, low=gain - 0.018, high=gain + 0.018, rows=rows)},
        )
        facts = '{"fingerprint": "", "files": "", "parent": null, "continues": false}'
        action = "promoted" if is_promoted else "rejected"
        own = {
            "tunegate.facts": facts,
            "verdict": action,
            tags.FLOW_RUN_URL: f"http://127.0.0.1:4200/v2/runs/flow-run/{run}",
        }
        own |= dict.fromkeys(("method", "parent", "start_from", "base_model", "fingerprint", "data_fingerprint"), run)
        with patch("time.time", at.timestamp):
            client.create_model_version(home.name, "made up", run, own | tags.gate_result_tags(result))
        about = {"version": number, "previous": champion, "metrics": result.metrics, "reason": result.reasons[0]}
        decisions.append(Decision(sequence=number, action=action, fingerprint="", who=GATE, at=at, **about))
        champion = number if is_promoted else champion
    journal = client.get_registered_model(home.name).tags["tunegate.history"]
    client.log_batch(journal, params=[Param(f"{each.sequence:06}", each.model_dump_json()) for each in decisions])
    client.set_registered_model_alias(home.name, "champion", str(champion))


@contextmanager
def up(config: Path) -> Iterator[str]:
    """Runs `tunegate up`, and yields the overview's address as soon as it is printed."""
    ports = [f"--{server}-port=0" for server in ("prefect", "mlflow", "overview")]
    ports += ["--endpoint-port=0"] * ("endpoint" in config.read_text())
    command = [sys.executable, "-m", "tunegate", "up", "--config", config, *ports]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        try:
            yield process.stdout.readline().split()[1]
        finally:
            process.terminate()
            process.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pipelines", type=int, default=20)
    parser.add_argument("--versions", type=int, default=200)
    parser.add_argument("--keep", type=Path, help="a folder to work in, which stays and can be used again")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder, names = options.keep or Path(scratch), [f"model-{number}" for number in range(options.pipelines)]
        for name in names if not (folder / ".tunegate").exists() else []:
            make_up(Home.at(folder / ".tunegate", name), options.versions, random.Random(name))
        config = workloads.write_pipelines(folder, {name: {"data": {"source": "rows.csv"}} for name in names})
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        started = time.perf_counter()
        with up(config) as url:
            print(f"up prints the address: {time.perf_counter() - started:.2f} s")
            for visit in ("at once", *["later"] * 5):
                page, started = browser.new_page(), time.perf_counter()
                page.goto(url, timeout=120_000)
                page.screenshot()
                print(f"{visit}: {time.perf_counter() - started:.2f} s, {page.locator('tr').count():,} rows of tables")
                page.close()


if __name__ == "__main__":
    main()
