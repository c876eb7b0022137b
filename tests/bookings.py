"""Rows whose answers are JSON objects, with fields that are copied from the prompt and one that has a few values."""

import json
import random

import tiny

from tunegate.answers.json_objects import JsonObjects

WORDS = " ".join(tiny.TOPICS.values()).split()


def rows(count, seed=0):
    draw, found = random.Random(seed), []
    for pair in tiny.pairs(count, seed):
        word = next(each for each in pair["prompt"].split() if each in WORDS)
        people = draw.randint(1, 9) if draw.random() < 0.5 else None
        prompt = pair["prompt"] + (f" for {people}" if people else "")
        found.append({"prompt": prompt, "completion": {"topic": pair["completion"], "word": word, "people": people}})
    return found


def record(prompt, answer):
    text = answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)
    return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": text}]}


def learnt(some):
    records = [record(row["prompt"], row["completion"]) for row in some]
    return JsonObjects().learnt(records, records)
