"""Suggests `data.columns` settings when detection fails. Each suggestion is first tried on a sample of the rows."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import median
from typing import Any

from tunegate.data.accounting import RowError
from tunegate.data.shapes.columns import (
    BESIDE_A_PROMPT,
    Cells,
    Shape,
    ShapeError,
    by_name,
    cell_at,
    is_about_the_row,
    plain,
)
from tunegate.data.shapes.dialects import COLUMNS, MARKS, ROLES, Names
from tunegate.data.shapes.options import OPTION_PART
from tunegate.data.shapes.turns import listed_turns, parsed, turns_in
from tunegate.data.shapes.values import as_text
from tunegate.records import Record, gist
from tunegate.wording import quoted

_LIKELY = Names(
    input="subject headline hypothesis sentence2 details",
    prompt="dialogue dialog conversation chat transcript goal message body sentence sentence1 premise review comment "
    "tweet email ticket description src source_text",
    completion="answers responses completions resolution label category intent class topic tag team sentiment summary "
    "highlights translation sql tgt target_text correct_answer ground_truth",
    chosen="good better best winner win positive pos correct right",
    rejected="bad worse worst loser lose negative neg incorrect wrong",
)
_NO_TEXT_TO_LEARN = re.compile(
    r"(.*_)?(role|status|state|mask|ids|tokens|length|len|count|score|rating|rank|model|version|license|type|flag"
    r"|name|start|end|hash|reason|cost|ms)|is_.*|num_.*"
)
_TOKENIZED = {"input_ids", "attention_mask"}
_YAML_KEYWORDS = {"null", "true", "false", "yes", "no", "on", "off"}
_TRIED_ROWS, _DEEPEST, _MOST_COLUMNS = 100, 3, 100
_USABLE_SHARE = 0.8
Reader = Callable[[Shape, Cells], Record]


@dataclass(frozen=True)
class _Column:
    """A column of text or numbers, or a path to some."""

    place: str
    name: str
    values: list[str]

    @property
    def is_wordy(self) -> bool:
        """Whether it has phrases that mostly differ from row to row."""
        is_long = median(len(value.split()) for value in self.values) >= 3 or median(map(len, self.values)) >= 20
        return is_long and 2 * len(set(self.values)) > len(self.values)

    @property
    def part(self) -> str | None:
        last_word = plain(self.name).rpartition("_")[2]
        return _LIKELY(self.name) or COLUMNS(self.name) or (COLUMNS(last_word) if len(last_word) > 1 else None)

    @property
    def asks(self) -> bool:
        return 2 * sum(value.endswith(("?", "？")) for value in self.values) > len(self.values)


def advice(error: ShapeError, sample: Sequence[Cells], read: Reader, *, pairs: bool) -> str:
    """The lines that follow the error."""
    sample = sample[:_TRIED_ROWS]
    names = list(sample[0])
    if not error.readings and _is_data(names, sample):
        return (
            "Its first row looks like the others, as if the file had no header. Add a line above it that names the "
            "columns, as in: prompt,answer\nIf it is the header, name the prompt and completion in data.columns."
        )
    lines: list[str] = []
    for reading in error.readings or _readings(sample, pairs):
        shape = _with_known_parts(reading, sample[0])
        if example := _tried(shape, sample, read):
            listing = ", ".join(f"{part}: {_yaml(place)}" for part, place in shape.items())
            lines += [f"{'Or' if lines else 'Name it in pipelines.yaml'}: data.columns: {{{listing}}}", f"  {example}"]
    if lines and any(" " in name for name in names) and not any(map(COLUMNS, names)):
        lines.append("If the first row is no header, add one above it instead.")
    if not lines and _TOKENIZED & set(names):
        return "The rows are already tokenized. Export their text, so that it gets this model's tokens."
    wanted = "prompt, chosen and rejected" if pairs else "prompt and completion"
    return (
        "\n".join(lines)
        or f"Name the {wanted} in data.columns. Each is a column, or a path into one, as in reply.text."
    )


def _is_data(names: list[str], sample: Sequence[Cells]) -> bool:
    """Whether the header is like a row: its cells occur again below it, or are phrases as long as those below."""
    if not all(isinstance(cell, str) for cells in sample for cell in cells.values()):
        return False
    below = {name: [cells.get(name, "").strip() for cells in sample] for name in names}
    is_like = {
        name: name in cells
        or (name.isdecimal() and all(map(str.isdecimal, cells)))
        or (
            len(name.split()) >= 3
            and min(map(len, cells)) * 0.8 <= len(name)
            and name[-1] in {cell[-1:] for cell in cells}
        )
        for name, cells in below.items()
    }
    return 2 * sum(is_like.values()) >= len(names)


def _readings(sample: Sequence[Cells], pairs: bool) -> Iterator[Shape]:
    """The candidate shapes that the columns' names and values clearly support."""
    found = by_name(sample[0])
    beside = {
        name for part, own in found.items() if part in BESIDE_A_PROMPT or part.startswith(OPTION_PART) for name in own
    }
    columns = [each for each in _columns(sample) if each.place not in beside]
    answers = [each for each in columns if each.part == "completion"]
    sides = [
        [each for each in columns if each.part == side or _LIKELY(plain(each.name).split("_")[0]) == side]
        for side in ("chosen", "rejected")
    ]
    others = [each for each in columns if each not in answers and not (pairs and each in sides[0] + sides[1])]
    named = [each for each in others if each.part in ("prompt", "text")]
    prompts = named or [each for each in others if each.is_wordy]
    if not prompts and found["input"] + found["passage"]:
        prompts = [_Column((found["input"] + found["passage"])[0], "", [""])]
    rest = [each for each in others if each not in prompts[:1]]
    if pairs:
        if len(sides[0]) == len(sides[1]) == 1 and len(prompts) == 1:
            yield {"prompt": prompts[0].place, "chosen": sides[0][0].place, "rejected": sides[1][0].place}
        return
    if not answers and len(rest) == 1 and prompts and rest[0].part is None:
        is_known_way_round = named or not rest[0].is_wordy or (prompts[0].asks and not rest[0].asks)
        answers = rest if is_known_way_round else []
        rest = []
    # An unexplained column of free text might be the answer. While there is one, it is not put into the prompt, and a
    # short label is not suggested as the answer.
    unread = [each for each in rest if each.is_wordy]
    answers = [each for each in answers if each.is_wordy] or answers
    if prompts and [each.part for each in unread] in ([], ["input"]):
        beside_it = {"input": unread[0].place} if unread else {}
        yield from ({"prompt": prompts[0].place, **beside_it, "completion": answer.place} for answer in answers[:3])
    yield from ({"text": name} for name in found["text"][:1] if not found["prompt"])
    lists = [name for name, cell in sample[0].items() if isinstance(cell, list)]
    if not prompts and len(lists) == 1 and _alternates(sample[0][lists[0]]):
        yield {"messages": lists[0]}


def _alternates(cell: Any) -> bool:
    """Whether a cell is a list that can be read as a conversation of at least one exchange."""
    try:
        return isinstance(cell, list) and any(ROLES(turn.get("role")) == "assistant" for turn in listed_turns(cell, ""))
    except (RowError, AttributeError):
        return False


def _columns(sample: Sequence[Cells]) -> Iterator[_Column]:
    """The candidate columns and paths: filled in most rows, and neither metadata, row numbers nor constant."""
    first_row = {name: parsed(cell) for name, cell in sample[0].items()}
    for place, name in islice(_leaves(first_row, "", "", 0), _MOST_COLUMNS):
        if is_about_the_row(name) or _NO_TEXT_TO_LEARN.fullmatch(plain(name)) or MARKS(name) not in (None, "label"):
            continue
        try:
            values = [text for cells in sample if (text := as_text(cell_at(place, cells)).strip())]
        except RowError:
            continue
        is_numbering = len(set(values)) == len(values) and all(map(str.isdecimal, values)) and not COLUMNS(name)
        if len(values) >= _USABLE_SHARE * len(sample) and len(set(values)) > 1 and not is_numbering:
            yield _Column(place, name, values)


def _leaves(value: Any, path: str, name: str, depth: int) -> Iterator[tuple[str, str]]:
    """The path to each text or number, and the name that says most about it. A list stands for its first item."""
    if isinstance(value, dict) and depth < _DEEPEST and not (depth and turns_in(value)):
        for key, inner in value.items():
            step = key if re.fullmatch(r"[A-Za-z_]\w*", key, re.ASCII) else json.dumps(key, ensure_ascii=False)
            is_column = not depth and not isinstance(inner, dict | list)
            own = name if name and COLUMNS(key) == "text" else key
            if not (depth and is_about_the_row(name)):
                yield from _leaves(inner, key if is_column else f"{path}.{step}".lstrip("."), own, depth + 1)
    elif isinstance(value, list):
        if (
            value
            and (isinstance(value[0], str) or len(value) == 1)
            and (COLUMNS(name) or _LIKELY(name)) == "completion"
        ):
            yield from _leaves(value[0], f"{path}[0]", name, depth)
    elif not isinstance(value, dict):
        yield path, name


def _with_known_parts(reading: Shape, cells: Cells) -> Shape:
    """A reading with the columns whose names say what they are."""
    if "text" in reading:
        return reading
    found = by_name({name: cell for name, cell in cells.items() if name not in reading.values()})
    if any(part.startswith(OPTION_PART) for part in (*found, *reading)):
        letters = [own[0] for part, own in by_name(cells).items() if part.startswith(OPTION_PART)]
        reading = {part: place for part, place in reading.items() if not part.startswith(OPTION_PART)}
        found["options"] = [f"[{', '.join(json.dumps(name, ensure_ascii=False) for name in letters)}]"]
    parts = ("system", "tools") if "messages" in reading else BESIDE_A_PROMPT
    return reading | {part: found[part][0] for part in parts if found[part] and part not in reading}


def _tried(shape: Shape, sample: Sequence[Cells], read: Reader) -> str | None:
    """A sentence that shows the first example under this shape, or None if too few of the rows convert."""
    records = []
    for cells in sample:
        try:
            records.append(read(shape, cells))
        except RowError as error:
            if error.fatal:
                return None
    if len(records) < _USABLE_SHARE * len(sample):
        return None
    first: Any = records[0]
    prompt, answer = (quoted(text, 120) for text in gist(first))
    if "text" in first:
        return f"That trains on all of {prompt}."
    worse = f" rather than {quoted(first['rejected'][-1]['content'], 120)}" if "rejected" in first else ""
    return f"That trains {answer}{worse} as the answer to {prompt}."


def _yaml(name: str) -> str:
    is_word = re.fullmatch(r"[A-Za-z_]\w*", name) and name.lower() not in _YAML_KEYWORDS
    return name if is_word else json.dumps(name, ensure_ascii=False)
