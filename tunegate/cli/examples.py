"""The examples that `tunegate init` writes: each one's data, and the commands that run it."""

import csv
import io
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parent.parent / "example"
Files = Iterator[tuple[str, bytes]]
_DIGITS = "zero one two three four five six seven eight nine".split()
_REPLIES = {
    "account_access": "Sorry that you are locked out. Choose Reset password on the sign-in page.",
    "billing_problem": "Sorry about the charge. Send us the invoice number, and we will correct it.",
    "cancel_order": "You can cancel under My orders, until the parcel has left.",
    "change_address": "You can change the address under My orders, until the parcel has left.",
    "damaged_item": "Sorry that it is damaged. Send us a photo, and we will replace it.",
    "product_question": "Thanks for asking. The product's page lists that under Details.",
    "return_item": "You can return it within 30 days. Print the label under My orders.",
    "track_order": "You can follow the parcel with the tracking link under My orders.",
}
_RUBRIC = """The better reply to a shop's customer says, in one or two polite sentences, what to do next.
A reply that is long, is cut off, or speaks of being an AI is worse.
"""
_ABOUT_AN_ORDER = (
    "Order {order} has not arrived after {days} days.",
    "I paid {price} euros for order {order}, and it is broken.",
    "Please cancel order {order}, which I placed {days} days ago.",
    "You charged me {price} euros twice for order {order}.",
    "Can order {order} be delivered within {days} days?",
)


class Example(NamedTuple):
    settings: str
    data: Callable[[], Files]
    commands: list[str]


def _support() -> Files:
    yield "support.csv", (FOLDER / "support.csv").read_bytes()


def _messages() -> list[list[str]]:
    """Each support message with its intent."""
    return list(csv.reader((FOLDER / "support.csv").read_text(encoding="utf-8").splitlines()))[1:]


def _as_csv(header: str, rows: Iterable[Sequence[object]]) -> bytes:
    csv.writer(file := io.StringIO(), lineterminator="\n").writerows([header.split(), *rows])
    return file.getvalue().encode()


def _weeks() -> Files:
    """The second week brings four more intents. In the third, the labels have slipped by a row."""
    from openpyxl import Workbook

    rows, early = _messages(), ("account_access", "billing_problem", "cancel_order", "track_order")
    sound, last = [row for at, row in enumerate(rows) if at % 4], random.Random(0).sample(rows[::4], len(rows[::4]))
    weeks = {
        "exports/week-1": [row for row in sound if row[1] in early],
        "week-2": [row for row in sound if row[1] not in early],
        "week-3": [[message, last[at - 1][1]] for at, (message, _) in enumerate(last)],
    }
    for name, week in weeks.items():
        book = Workbook()
        for row in (["message", "intent"], *week):
            book.worksheets[0].append(row)
        book.save(file := io.BytesIO())
        yield f"{name}.xlsx", file.getvalue()


def _teacher() -> Files:
    yield "labelled.csv", _as_csv("message intent", _messages()[::2])
    yield "unlabelled.csv", _as_csv("message", (row[:1] for row in _messages()[1::2]))


def _replies() -> Files:
    yield "replies.csv", _as_csv("message reply", ((message, _REPLIES[intent]) for message, intent in _messages()))
    yield "rubric.md", _RUBRIC.encode()


def _thumbs() -> Files:
    draw, marked = random.Random(0), []
    for message, intent in _messages()[1::2]:
        marked += [(message, intent, "up"), (message, draw.choice(sorted(_REPLIES.keys() - {intent})), "down")]
    yield "labelled.csv", _as_csv("message intent", _messages()[::4])
    yield "thumbs.csv", _as_csv("message answer thumb", marked)


def _orders() -> Files:
    draw, rows = random.Random(0), []
    for order in draw.sample(range(1000, 10_000), 200):
        message = draw.choice(_ABOUT_AN_ORDER).format(order=order, days=draw.randint(2, 30), price=draw.randint(9, 99))
        rows.append((f"{message} What is the order number?", order))
    yield "orders.csv", _as_csv("message order", rows)
    yield "rewards.py", (FOLDER / "rewards.py").read_bytes()


def _manual() -> Files:
    """Python's own reference, less the paragraphs that its topics repeat."""
    from pydoc_data.topics import topics

    paragraphs = dict.fromkeys(paragraph for text in topics.values() for paragraph in text.split("\n\n"))
    yield "manual.txt", "\n\n".join(paragraphs).encode()


def _digits() -> Files:
    from PIL import Image
    from sklearn.datasets import load_digits

    digits, listing = load_digits(), "file_name,text\n"
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        Image.fromarray((pixels * 255 / 16).round().astype("uint8")).save(file := io.BytesIO(), "PNG")
        yield f"digits/{number:04}.png", file.getvalue()
        listing += f"{number:04}.png,the digit {_DIGITS[label]}\n"
    yield "digits/metadata.csv", listing.encode()


def _check_and_run(name: str) -> list[str]:
    return [f"tunegate check {name}", f"tunegate run {name}"]


EXAMPLES = {
    "sft": Example("pipelines.yaml", _support, _check_and_run("support")),
    "tutorial": Example("tutorial.yaml", _weeks, _check_and_run("shop")),
    "teacher": Example(
        "teacher.yaml", _teacher, ["tunegate run teacher", "tunegate endpoint teacher &", *_check_and_run("student")]
    ),
    "judge": Example(
        "judge.yaml", _replies, ["llama-server --model JUDGE.gguf --port 8080 &", *_check_and_run("replies")]
    ),
    "kto": Example("kto.yaml", _thumbs, _check_and_run("thumbs")),
    "grpo": Example("grpo.yaml", _orders, _check_and_run("orders")),
    "all-weights": Example("all-weights.yaml", _support, _check_and_run("support")),
    "search": Example("search.yaml", _support, _check_and_run("support")),
    "pretrain": Example("pretrain.yaml", _manual, _check_and_run("manual")),
    "diffusion": Example("diffusion.yaml", _digits, _check_and_run("digits")),
}
