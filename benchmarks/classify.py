"""The accuracy, time, scope and serving speed of `method: classify`, through the commands that a user types.

Each part is a pipeline in a new folder under FOLDER. The test files are only scored, and no setting was chosen on them.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import serving
import workloads
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from tunegate.config.methods import DEFAULT_ENCODER

NAME = "intents"
PLAIN_SCRIPT = """
import sys, pandas as pd
from sentence_transformers import SentenceTransformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline, make_union

rows = pd.read_csv(sys.argv[1]).sample(frac=1, random_state=0)
held, train = rows[: len(rows) // 10], rows[len(rows) // 10 :]
embed = lambda texts: encoder.encode(list(texts), normalize_embeddings=True)
encoder = SentenceTransformer(sys.argv[2])
dense = LogisticRegression(C=30, max_iter=1000, tol=1e-5).fit(embed(train.text), train.category)
characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 4), sublinear_tf=True)
features = make_union(TfidfVectorizer(sublinear_tf=True), characters)
sparse = make_pipeline(features, LogisticRegression(C=30, max_iter=1000)).fit(train.text, train.category)
logits = 0.7 * dense.predict_log_proba(embed(held.text)) + 0.3 * sparse.predict_log_proba(held.text)
assert (dense.classes_[logits.argmax(axis=1)] == held.category).mean() > 0.9
"""


@contextmanager
def timed(name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    print(f"{name}: {time.perf_counter() - started:.0f} s", flush=True)


def train(folder: Path, rows: pd.DataFrame, **settings: Any) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rows.to_json(folder / "rows.jsonl", orient="records", lines=True)
    own = {"method": "classify", "model": DEFAULT_ENCODER, "data": {"source": "rows.jsonl"}} | settings
    workloads.write_config(folder, NAME, **own)
    with timed(f"{folder.name}: a run on {len(rows):,} rows"):
        outcome = workloads.call(folder, "run", NAME)
    print(" ", *outcome.get("reasons") or [outcome], flush=True)


def predict(folder: Path, texts: pd.Series) -> pd.DataFrame:
    texts.to_frame("text").to_json(folder / "texts.jsonl", orient="records", lines=True)
    (folder / "answers.jsonl").unlink(missing_ok=True)
    workloads.call(folder, "predict", NAME, "texts.jsonl", "--out", "answers.jsonl", "--version", "1")
    return pd.read_json(folder / "answers.jsonl", lines=True)


def banking(data: Path, name: str = "banking77.csv") -> pd.DataFrame:
    return pd.read_csv(data / name).sample(frac=1, random_state=0, ignore_index=True)


def show_accuracy(data: Path, folder: Path) -> None:
    test = banking(data, "banking77-test.csv")
    found = predict(folder, test.text)
    print(
        f"  {(found.answer == test.category).mean():.2%} right, at a mean confidence of {found.confidence.mean():.1%}"
    )


def show_scope(data: Path, folder: Path, most: int | None = None) -> None:
    bookings = pd.read_json(data / "bookings-test.jsonl", lines=True).sample(frac=1, random_state=0)
    own = {} if folder.name == "example" else {"test messages": banking(data, "banking77-test.csv").text}
    for name, texts in (own | {"bookings": bookings.prompt}).items():
        found = predict(folder, texts[:most])
        flagged, sure = found.out_of_scope.mean(), (found.confidence > 0.9).mean()
        print(f"  Of {len(found):,} {name}, {flagged:.1%} are out of scope, and {sure:.1%} above 0.9", flush=True)


def show_rate(data: Path, folder: Path, requests: int) -> None:
    with serving.server([*serving.TUNEGATE, "endpoint"], folder) as (url, _):
        texts = banking(data, "banking77-test.csv").text
        for some in (texts[-2 * serving.CLIENTS :], texts[:requests]):  # the first warm it up
            bodies, replies, started = (serving.chat(text, f"{NAME}@1") for text in some), [], time.perf_counter()
            asyncio.run(serving.load(f"{url}/v1/chat/completions", bodies, replies))
        rate = len([reply.raise_for_status() for reply in replies]) / (time.perf_counter() - started)
    print(f"  {rate:.1f} requests a second")


def default(data: Path, folder: Path) -> None:
    with timed("A plain script"):
        subprocess.run([sys.executable, "-c", PLAIN_SCRIPT, data / "banking77.csv", DEFAULT_ENCODER], check=True)
    train(folder, banking(data))
    show_accuracy(data, folder)
    show_scope(data, folder)
    show_rate(data, folder, 3000)


def weeks(data: Path, folder: Path) -> None:
    rows = banking(data)
    train(folder, rows[: round(len(rows) / 1.05)])
    train(folder, rows)


def example(data: Path, folder: Path) -> None:
    train(folder, pd.read_csv(Path(__file__).parents[1] / "examples/support.csv"))
    show_scope(data, folder, 1000)


def tuned(data: Path, folder: Path) -> None:
    train(folder, banking(data), train={"lora": True})
    show_accuracy(data, folder)


def few(data: Path, folder: Path) -> None:
    train(folder, banking(data).groupby("category").head(5))
    show_accuracy(data, folder)


def sets(data: Path, folder: Path) -> None:
    rows, test = (pd.read_json(data / f"multi-intent{part}.jsonl", lines=True) for part in ("", "-test"))
    train(folder, rows)
    given = predict(folder, test.text).answer.map(json.loads)
    columns = MultiLabelBinarizer().fit([*test.intents, *given])
    print(f"  micro F1 {f1_score(columns.transform(test.intents), columns.transform(given), average='micro'):.1%}")


def sft(data: Path, folder: Path) -> None:
    """The scope depends only on the rows, and the speed hardly on the weights, so a few steps will do."""
    train(folder, banking(data), method="sft", model=workloads.SMALL_MODEL, train={"max_steps": 30})
    show_scope(data, folder, 1000)
    show_rate(data, folder, 400)


def main() -> None:
    parts = {each.__name__: each for each in (default, weeks, example, tuned, few, sets, sft)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    for name in options.only:
        parts[name](options.data.absolute(), options.folder.absolute() / name)


if __name__ == "__main__":
    main()
