"""An application that has a large model route support messages. Only its base URL and model name are tunegate's."""

import csv
import sys
from collections import Counter
from pathlib import Path

from openai import OpenAI

INSTRUCTIONS = "You route an online shop's support messages. Answer with the intent alone."
client = OpenAI(base_url=sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000/v1", api_key="unused", max_retries=12)

answered_by = Counter[str]()
with Path(__file__).with_name("support.csv").open(newline="", encoding="utf-8") as file:
    for row in csv.DictReader(file):
        reply = client.chat.completions.create(
            model="route",
            messages=[{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": row["message"]}],
        )
        answered_by[reply.model] += 1
for model, count in answered_by.most_common():
    print(f"{model} has answered {count} requests.")
