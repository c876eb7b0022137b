"""The command `init`, and the examples that it writes: each one's data, and the commands that run it."""

import csv
import io
import random
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import typer

from tunegate.cli.terminal import DEFAULT_CONFIG, ConfigFile, out, working
from tunegate.errors import InputError

Name = Literal[
    "sft",
    "classify",
    "extract",
    "fallback",
    "tutorial",
    "teacher",
    "judge",
    "kto",
    "grpo",
    "all-weights",
    "search",
    "pretrain",
    "diffusion",
]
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


def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write them.")] = Path(),
    example: Annotated[Name, typer.Option(help="Which example.")] = "sft",
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Write a working pipelines.yaml and its example data."""
    target = folder / config
    settings, data, commands = EXAMPLES[example]
    with working():
        own = {target.parent / "examples" / path: content for path, content in data()}
        files = {target: (FOLDER / settings).read_bytes()} | own
        for path, content in files.items():
            if path.exists() and not (path.is_file() and path.read_bytes() == content):
                raise InputError(f"{path} already exists, so nothing was written. Choose another folder.")
        for path, content in files.items():
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            except OSError as error:
                raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    option, first = "" if target == DEFAULT_CONFIG else f" --config {shlex.quote(str(target))}", next(iter(own))
    out.print(f"Wrote {target} and {first.parent if len(own) > 1 else first}. Next:\n")
    for command, background, _ in (each.partition(" &") for each in commands):
        out.print(f"  {command}{option if command.startswith('tunegate') else ''}{background}")


class ExampleProject(NamedTuple):
    settings: str
    data: Callable[[], Files]
    commands: list[str]


def _support() -> Files:
    yield "support.csv", (FOLDER / "support.csv").read_bytes()


def _tickets() -> Files:
    yield "tickets.jsonl", (FOLDER / "tickets.jsonl").read_bytes()
    yield from _support()


def _application() -> Files:
    yield "application.py", (FOLDER / "application.py").read_bytes()
    yield from _support()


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
    "sft": ExampleProject("sft.yaml", _support, _check_and_run("support")),
    "extract": ExampleProject("pipelines.yaml", _tickets, [*_check_and_run("tickets"), "tunegate run support"]),
    "classify": ExampleProject("classify.yaml", _support, _check_and_run("route")),
    "fallback": ExampleProject(
        "fallback.yaml",
        _application,
        [
            *("tunegate run large", "tunegate endpoint &", "python examples/application.py", "tunegate run route"),
            *("python examples/application.py", "tunegate status route"),
        ],
    ),
    "tutorial": ExampleProject("tutorial.yaml", _weeks, _check_and_run("shop")),
    "teacher": ExampleProject(
        "teacher.yaml", _teacher, ["tunegate run teacher", "tunegate endpoint teacher &", *_check_and_run("student")]
    ),
    "judge": ExampleProject(
        "judge.yaml", _replies, ["llama-server --model JUDGE.gguf --port 8080 &", *_check_and_run("replies")]
    ),
    "kto": ExampleProject("kto.yaml", _thumbs, _check_and_run("thumbs")),
    "grpo": ExampleProject("grpo.yaml", _orders, _check_and_run("orders")),
    "all-weights": ExampleProject("all-weights.yaml", _support, _check_and_run("support")),
    "search": ExampleProject("search.yaml", _support, _check_and_run("support")),
    "pretrain": ExampleProject("pretrain.yaml", _manual, _check_and_run("manual")),
    "diffusion": ExampleProject("diffusion.yaml", _digits, _check_and_run("digits")),
}
