"""How much a classifier takes over from a stand-in for a large model, and whether its bound holds.

The stand-in gives Banking77's labels, but a neighbouring one to 3% of the messages. `live` sends requests to a real
endpoint, with a run after each 1,250, an outage of the stand-in and a kill of the endpoint. `proofs` and `drift` are
simulations of the gate and the watch, on the answers of linear models to messages whose true disagreement is known.
"""

import argparse
import asyncio
import json
import sqlite3
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import numpy as np
import pandas as pd
import serving
import workloads
from aiohttp import web

from tunegate.config.gate import Gate
from tunegate.config.methods import DEFAULT_ENCODER
from tunegate.gate.improvement import Evidence, judge_improvement
from tunegate.gate.scores import CANDIDATE, CHAMPION, TAKEOVER
from tunegate.gate.takeover import OnSample, Proof, Sample, as_scores, prove, watch
from tunegate.store.process import listen, url_of

NAME, PERIOD, PERIODS, BOUND, THINKING_SECONDS = "route", 1250, 8, 0.05, 0.1
TERMS = Proof(fallback="big", max_disagreement=BOUND, confidence=0.95)


def messages(data: Path) -> pd.DataFrame:
    """Both files, shuffled, with the stand-in's answers."""
    rows = pd.concat([pd.read_csv(data / name) for name in ("banking77.csv", "banking77-test.csv")])
    rows = rows.drop_duplicates("text").sample(frac=1, random_state=0, ignore_index=True)
    labels = sorted(set(rows.category))
    neighbours = rows.category.map(dict(zip(labels, [*labels[1:], labels[0]], strict=True)))
    return rows.assign(answer=neighbours.where(np.random.default_rng(0).random(len(rows)) < 0.03, rows.category))


def stand_in(data: Path, folder: Path, descriptor: int) -> None:
    """It is down while the file `outage` exists, and lists in `answered` the `user` of each request that it answers."""
    import socket

    answers, answered = (
        dict(messages(data)[["text", "answer"]].to_numpy()),
        (folder / "answered").open("a", buffering=1),
    )

    async def chat(request: web.Request) -> web.Response:
        if (folder / "outage").exists():
            return web.json_response({"error": {"message": "Overloaded."}}, status=503)
        body = await request.json()
        await asyncio.sleep(THINKING_SECONDS)
        print(body["user"], file=answered)
        message = {"role": "assistant", "content": answers[body["messages"][-1]["content"]]}
        usage = {"prompt_tokens": 420, "completion_tokens": 5}
        return web.json_response(
            {"model": "big", "choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}
        )

    app = web.Application()
    app.router.add_post("/v1/chat/completions", chat)
    web.run_app(app, sock=socket.socket(fileno=descriptor), print=None)


class Answered(NamedTuple):
    user: str
    id: str
    is_local: bool
    differs: bool
    seconds: float


def send(url: str, rows: pd.DataFrame, tag: str, model: str = "big", halfway: Any = None) -> list[Answered]:
    """Sixteen clients send each row once. A request that fails is not tried again."""
    found, waiting = list[Answered](), enumerate(rows.itertuples())

    async def client(http: aiohttp.ClientSession) -> None:
        for count, row in waiting:
            if halfway and count == len(rows) // 2:
                halfway()
            turns = [{"role": "system", "content": workloads.SYSTEM_PROMPT}, {"role": "user", "content": row.text}]
            body, started = {"model": model, "messages": turns, "user": f"{tag}-{row.Index}"}, time.perf_counter()
            try:
                async with http.post(f"{url}/v1/chat/completions", json=body) as reply:
                    given = await reply.json()
            except aiohttp.ClientError:
                continue
            if reply.ok:
                is_local = given["model"] not in ("big", f"{NAME}@fallback")
                differs = given["choices"][0]["message"]["content"] != row.answer
                found.append(Answered(body["user"], given.get("id"), is_local, differs, time.perf_counter() - started))

    async def clients() -> None:
        async with aiohttp.ClientSession() as http:
            await asyncio.gather(*(client(http) for _ in range(serving.CLIENTS)))

    asyncio.run(clients())
    return found


def shares(found: list[Answered]) -> str:
    local, differing = (statistics.fmean(getattr(each, name) for each in found) for name in ("is_local", "differs"))
    return f"{local:.1%} answered here, {differing:.1%} differ"


def milliseconds(found: list[Answered]) -> float:
    return 1000 * statistics.median(each.seconds for each in found)


def live(data: Path, folder: Path) -> None:
    rows, log = messages(data), list[Answered]()
    with ExitStack() as stack:
        listener = stack.enter_context(listen())
        command = [sys.executable, __file__, data, folder, "--stand-in", str(listener.fileno())]
        stack.callback(subprocess.Popen(command, pass_fds=[listener.fileno()]).kill)
        fallback = {"url": f"{url_of(listener)}/v1", "model": "big", "prices": {"input": 2.5, "output": 10}}
        workloads.write_config(
            folder,
            NAME,
            method="classify",
            model=DEFAULT_ENCODER,
            data={"source": {"traffic": True}},
            endpoint={"fallback": fallback},
        )

        def endpoint() -> tuple[str, Any]:
            return stack.enter_context(serving.server([*serving.TUNEGATE, "endpoint"], folder))

        url, process = endpoint()
        for period in range(PERIODS):
            own, tag = rows[period * PERIOD :][:PERIOD], f"period{period}"
            found = send(url, own, tag, halfway={2: (folder / "outage").touch, 4: process.kill}.get(period))
            (folder / "outage").unlink(missing_ok=True)
            if period == 4:
                url, process = endpoint()
            failed = own.drop([int(each.user.partition("-")[2]) for each in found])
            log += (found := found + send(url, failed, f"{tag}again"))
            print(f"Period {period + 1}: {shares(found)}. {len(failed)} failed, and were sent again.", flush=True)
            outcome = workloads.call(folder, "run", NAME)
            print(" ", outcome.get("outcome"), *outcome.get("reasons") or [outcome], flush=True)
        time.sleep(10)
        rest = rows[PERIODS * PERIOD :]
        log += (found := send(url, rest, "rest"))
        print(f"After {PERIODS * PERIOD:,} requests, on {len(rest):,} more: {shares(found)}")
        audit(folder, log)
        print(json.dumps(workloads.call(folder, "status", NAME)["takeover"], indent=2))

        passed_on = rest.loc[[int(each.user.partition("-")[2]) for each in found if not each.is_local]]
        direct = milliseconds(send(url_of(listener), passed_on, "direct"))
        own = milliseconds(send(url, passed_on, "own", f"{NAME}@{outcome['champion']}"))
        mixed = milliseconds([each for each in found if not each.is_local])
        only = milliseconds([each for each in send(url, passed_on, "only") if not each.is_local])
        asked = milliseconds(send(url, passed_on, "asked", f"{NAME}@fallback"))
        local = milliseconds([each for each in found if each.is_local])
        print(f"Median ms at 16 clients. The stand-in alone: {direct:.0f}. The champion alone: {own:.0f}.")
        print(f"In the mixed traffic: {local:.0f} here, and {mixed - direct:.0f} added to a request that is passed on.")
        print(f"Added if all are passed on: {only - direct:.0f}, and {asked - direct:.0f} without the champion.")


def audit(folder: Path, answered: list[Answered]) -> None:
    with closing(sqlite3.connect(folder / ".tunegate/endpoint/traffic.db")) as database:
        logged = dict(database.execute("SELECT id, user FROM tunegate_requests_1").fetchall())
    answers = Counter((folder / "answered").read_text().split()) + Counter(
        each.user for each in answered if each.is_local
    )
    twice = sum(count > 1 for count in (answers | Counter(map(json.loads, logged.values()))).values())
    lost = sum(each.id not in logged for each in answered)
    print(f"Of {len(answered):,} answers, {lost} are not in the log, and {twice} were given twice.")


class Model(NamedTuple):
    """Its answers to the whole population of messages."""

    confidences: np.ndarray
    differs: np.ndarray

    def on(self, rows: np.ndarray) -> Sample:
        return Sample.of_distinct(self.confidences[rows], self.differs[rows])

    def disagreement(self, threshold: float | None, rows: Any = slice(None)) -> float:
        return 0.0 if threshold is None else float((self.differs & (self.confidences >= threshold))[rows].mean())


class Simulation:
    """Models are fitted to some of the first 7,000 messages, and the others are the population of requests."""

    def __init__(self, data: Path) -> None:
        from sentence_transformers import SentenceTransformer

        self.rows, self.draw = messages(data), np.random.default_rng(0)
        self.embeddings = SentenceTransformer(DEFAULT_ENCODER).encode(list(self.rows.text), normalize_embeddings=True)
        self.fitting, self.population = np.arange(7000), np.arange(7000, len(self.rows))

    def fitted(self, among: np.ndarray, count: int) -> Model:
        from sklearn.linear_model import LogisticRegression

        rows, answers = self.draw.choice(among, count, replace=False), self.rows.answer.to_numpy()
        model = LogisticRegression(C=30, max_iter=300).fit(self.embeddings[rows], answers[rows])
        chances = model.predict_proba(self.embeddings[self.population])
        jitter = self.draw.uniform(0, 1e-4, len(chances))
        return Model(chances.max(axis=1) - jitter, model.classes_[chances.argmax(axis=1)] != answers[self.population])

    def promotions(self, weeks: list[list[Model]]) -> Iterator[float]:
        """The true disagreement of each version that is promoted with a threshold, as the sample grows by the week."""
        sample, champion = self.draw.integers(len(self.population), size=250), None
        for candidates in weeks:
            sample = np.append(sample, self.draw.integers(len(self.population), size=125))[-2000:]
            models = {CANDIDATE: candidates[self.draw.integers(len(candidates))]} | (
                {CHAMPION: champion} if champion else {}
            )
            proofs = {name: prove(each.on(sample), TERMS) for name, each in models.items()}
            if champion and any(each.threshold for each in proofs.values()):
                scored = {
                    name: OnSample(proof=own, answered=models[name].on(sample).shares_answered(own.threshold))
                    for name, own in proofs.items()
                }
                policy = Gate().model_copy(update={"metric": TAKEOVER})
                if not judge_improvement(policy, Evidence(as_scores(scored), champion=1)).finding.passed:
                    continue
            champion = models[CANDIDATE]
            if proofs[CANDIDATE].threshold:
                yield champion.disagreement(proofs[CANDIDATE].threshold)

    def proofs(self, trials: int) -> None:
        growing = [[self.fitted(self.fitting, count) for _ in range(2)] for count in range(900, 5400, 500)]
        equal = [[self.fitted(self.fitting, 3000) for _ in range(6)]] * len(growing)
        for name, weeks in {"models that improve": growing, "models that are all alike": equal}.items():
            found = np.array([each for _ in range(trials) for each in self.promotions(weeks)])
            share = float((found > BOUND).mean())
            error = 2 * (share * (1 - share) / len(found)) ** 0.5
            print(f"With {name}: {share:.1%} ± {error:.1%} of {len(found):,} promoted versions exceed the bound.")
            print(f"  Their mean disagreement is {found.mean():.1%}, and the highest {found.max():.1%}.", flush=True)

    def drift(self, trials: int, models: int = 5) -> None:
        """After 300 quiet sampled requests, a fifth of the traffic turns to 15 intents that the model never saw."""
        found = []
        for _ in range(models):
            is_new = self.rows.category.isin(
                self.draw.choice(self.rows.category.unique(), 15, replace=False)
            ).to_numpy()
            model = self.fitted(self.fitting[~is_new[self.fitting]], 4000)
            old, new = (np.flatnonzero(is_new[self.population] == each) for each in (False, True))
            found += [self.changed(model, old, new) for _ in range(trials // models)]
        rates = pd.DataFrame(found)
        mean, holds = rates.mean(), (rates.watched <= BOUND).mean()
        print(f"After 300 sampled requests, the disagreement is {mean.watched:.1%}. Unwatched: {mean.unwatched:.1%}.")
        print(f"The bound then holds in {holds:.1%} of {len(rates)} trials, and the test is sure in {mean.alarm:.0%}.")
        print(f"Without a change, {mean.false_alarm:.1%} of the trials raise an alarm within 2,000 sampled requests,")
        print(f"and the stricter threshold is in force for {mean.tightened:.1%} of the time.")

    def changed(self, model: Model, old: np.ndarray, new: np.ndarray) -> dict[str, float]:
        choose = self.draw.choice
        proof = prove(model.on(choose(old, 1250)), TERMS)

        def watching(rows: np.ndarray) -> Any:
            return watch(proof, np.arange(1.0, len(rows) + 1), model.on(rows), np.full(len(rows), proof.threshold or 1))

        def mixed(threshold: float | None) -> float:
            return 0.8 * model.disagreement(threshold, old) + 0.2 * model.disagreement(threshold, new)

        quiet = choose(old, 2000)
        after = watching(
            np.append(quiet[:300], np.where(self.draw.random(300) < 0.2, choose(new, 300), choose(old, 300)))
        )
        return {
            "unwatched": mixed(proof.threshold),
            "watched": mixed(after.threshold),
            "alarm": after.breach is not None,
            "false_alarm": watching(quiet).breach is not None,
            "tightened": statistics.fmean(
                watching(quiet[:end]).threshold != proof.threshold for end in range(300, 2001, 100)
            ),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path, help="A new one.")
    parser.add_argument("--only", nargs="+", choices=(parts := ["live", "proofs", "drift"]), default=parts)
    parser.add_argument("--trials", type=int, default=300)
    parser.add_argument("--stand-in", type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()
    given.folder.mkdir(exist_ok=True)
    if given.stand_in:
        return stand_in(given.data, given.folder, given.stand_in)
    if "live" in given.only:
        live(given.data.resolve(), given.folder.resolve())
    simulation = Simulation(given.data) if {"proofs", "drift"} & set(given.only) else None
    for part in (each for each in parts[1:] if each in given.only):
        getattr(simulation, part)(given.trials)
    return None


if __name__ == "__main__":
    main()
