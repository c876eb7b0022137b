"""How long the pages of `tunegate up` take to open in a browser, over a made-up log. It needs Chromium."""

import argparse
import random
import shutil
import tempfile
import time
from pathlib import Path

import workloads
from overview import make_up, up
from playwright.sync_api import sync_playwright

from tunegate.config.loading import Config
from tunegate.config.schema import Pipeline
from tunegate.store.endpoint import begin_log
from tunegate.store.exchanges import FALLBACK, REQUESTS, conversation_of
from tunegate.store.home import Home
from tunegate.store.traffic import Traffic

NAME, BATCH, WEEK = "route", 10_000, 7 * 86400
WORDS = "card lost parcel late refund invoice password locked transfer fee table booking cancel order address".split()


def fill_log(pipeline: Pipeline, requests: int) -> None:
    """All of the last week. Half went to the fallback, 5% are sampled, 3% out of scope and 0.2% corrected."""
    draw, now = random.Random(0), time.time()

    def row(number: int) -> dict[str, object]:
        text = " ".join(draw.choices(WORDS, k=draw.randint(1, 12)))
        chat, at = {"messages": [{"role": "user", "content": text}]}, now - WEEK * (1 - number / requests)
        is_sampled, is_corrected = draw.random() < 0.05, draw.random() < 0.002
        is_passed_on = is_sampled or draw.random() < 0.5
        return {
            "id": f"chatcmpl-{draw.getrandbits(128):032x}",
            "pipeline": NAME,
            "at": at,
            "chat": chat,
            "conversation": conversation_of(chat),
            "answer": {"role": "assistant", "content": draw.choice(WORDS)},
            "version": FALLBACK if is_passed_on else 1,
            "fallback": "big" if is_passed_on else None,
            "route": "sampled" if is_sampled else "unsure" if is_passed_on else None,
            "confidence": draw.random(),
            "out_of_scope": draw.random() < 0.03,
            "sampled_at": at if is_sampled else None,
            "differs": is_passed_on and draw.random() < 0.1,
            "seconds": draw.random(),
            "prompt_tokens": 400,
            "answer_tokens": 4,
            "correction": "card" if is_corrected else None,
            "corrected_at": at if is_corrected else None,
        }

    begin_log(pipeline)
    for first in range(0, requests, BATCH):
        with Traffic.of(pipeline).transaction() as connection:
            connection.execute(REQUESTS.insert(), [row(at) for at in range(first, min(first + BATCH, requests))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--keep", type=Path, help="a folder to work in, which stays and can be used again")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder, fallback = options.keep or Path(scratch), {"url": "http://127.0.0.1:9/v1", "model": "big"}
        settings = {"data": {"source": {"traffic": True}}, "endpoint": {"fallback": fallback}}
        folder.mkdir(exist_ok=True)
        config = workloads.write_pipelines(folder, {NAME: settings})
        if not (folder / ".tunegate").exists():
            make_up(Home.at(folder / ".tunegate", NAME), 50, random.Random(0))
            fill_log(Config(config).pipeline(NAME), options.requests)
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        with up(config) as url:
            time.sleep(30)  # the other servers are starting
            page, own = browser.new_page(), ("review", "review?kind=unsure", "topics", "decide", "try")
            for path in ("/", *(f"/pipelines/{NAME}/{each}" for each in own)):
                seconds = []
                for _ in range(5):
                    started = time.perf_counter()
                    response = page.goto(url + path, timeout=120_000)
                    seconds.append(time.perf_counter() - started)
                    assert getattr(response, "ok", False), page.inner_text("body")
                print(f"{path}: {seconds[0]:.2f} s at first, and at most {max(seconds[1:]):.2f} s after that")


if __name__ == "__main__":
    main()
