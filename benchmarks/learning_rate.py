"""Trains for one epoch at multiples of `learning_rate: auto`, and prints each adapter's loss on unseen rows."""

import argparse
import json
import tempfile
from pathlib import Path

import workloads

from tunegate.config.data import Data
from tunegate.config.models import Model
from tunegate.config.schema import Pipeline
from tunegate.config.training import SftTrain
from tunegate.methods import sft
from tunegate.methods.scoring import ModelSpec, ScoreJob, ScoreRequest
from tunegate.models.base import pin
from tunegate.models.loading import load_config
from tunegate.pipeline.prepare import prepare
from tunegate.store import tables
from tunegate.training.job import TrainJob
from tunegate.training.loop import train
from tunegate.training.schedule import auto_learning_rate


def trial(workload: workloads.Workload, model: str, multiples: list[float], folder: Path) -> None:
    data = Data(
        source=[workloads.write_pairs(folder / "rows.csv", workload.rows)],
        validation_source=[workloads.write_pairs(folder / "unseen.csv", workload.unseen)],
        system_prompt=workload.system_prompt,
    )
    pipeline = Pipeline(name="trial", root=folder, home=folder, model=Model(id=model), data=data)
    prepared = prepare(pipeline)
    splits, rendering = prepared.splits, prepared.rendering
    base = pin(pipeline.model, folder, rendering.tokenizer)
    auto = auto_learning_rate(load_config(base).hidden_size)
    print(f"{model}: {splits.train_rows} training rows, {splits.validation_rows} unseen")
    for multiple in multiples:
        adapter = folder / f"adapter-{multiple}"
        job = TrainJob.of(pipeline, base, rendering, splits, folder / f"checkpoints-{multiple}", adapter)
        job.settings = SftTrain(epochs=1, learning_rate=auto * multiple)
        train(job, sft.make_recipe, lambda step: None)
        spec, results = ModelSpec(base=base, rendering=rendering, weights=adapter), adapter / "results"
        request = ScoreRequest(spec=spec, kind="loss", records=splits.validation, output=results)
        sft.score(ScoreJob(requests=[request]))
        found = [json.loads(row["result"]) for row in tables.rows(tables.read(*tables.parts(results)))]
        loss = sum(each["total"] for each in found) / sum(each["tokens"] for each in found)
        print(f"{multiple:g} x auto = {auto * multiple:.2e}: loss {loss:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["intents", "math"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default=workloads.SMALL_MODEL)
    parser.add_argument("--multiples", type=float, nargs="+", default=[0.125, 0.5, 1, 2])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        trial(getattr(workloads, options.workload)(options.file), options.model, options.multiples, Path(folder))


if __name__ == "__main__":
    main()
