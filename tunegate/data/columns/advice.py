"""Suggests `data.columns` settings when detection fails. Each suggestion is first tried on a sample of the rows."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tunegate.data.accounting import RowError
from tunegate.data.columns.detection import BESIDE_A_PROMPT, ShapeError, by_name, with_named_parts
from tunegate.data.columns.paths import Cells, Shape
from tunegate.data.columns.profiles import USABLE_SHARE, Sample
from tunegate.data.columns.readings import likely
from tunegate.data.shapes.dialects import COLUMNS, ROLES, is_about_the_row
from tunegate.data.shapes.options import OPTION_PART
from tunegate.data.shapes.turns import listed_turns
from tunegate.records import Record, gist
from tunegate.wording import quoted

_TOKENIZED = {"input_ids", "attention_mask"}
_YAML_KEYWORDS = {"null", "true", "false", "yes", "no", "on", "off"}
_TRIED_ROWS = 100
Reader = Callable[[Shape, Cells], Record]


def advice(error: ShapeError, sample: Sample, read: Reader, *, pairs: bool) -> tuple[str, list[Shape]]:
    """The lines that follow the error, and the readings that they offer."""
    names, rows = sample.names, sample.rows[:_TRIED_ROWS]
    if not error.readings and _is_data(names, rows):
        return (
            "Its first row looks like the others, as if the file had no header. Add a line above it that names the "
            "columns, as in: prompt,answer (with the file's own delimiter)\n"
            "If it is the header, name the prompt and completion in data.columns."
        ), []
    lines, offered = list[str](), []
    for reading in error.readings or _readings(sample, pairs):
        shape = _as_setting(reading, sample.first)
        if example := _tried(shape, rows, read):
            offered.append(shape)
            listing = ", ".join(f"{part}: {as_yaml(place)}" for part, place in shape.items())
            lines += [f"{'Or' if lines else 'Name it in pipelines.yaml'}: data.columns: {{{listing}}}", f"  {example}"]
    if lines and any(" " in name for name in names) and not any(map(COLUMNS, names)):
        lines.append("If the first row is no header, add one above it instead.")
    if not lines and _TOKENIZED & set(names):
        lines = ["The rows are already tokenized. Export their text, so that it gets this model's tokens."]
    wanted = "prompt, chosen and rejected" if pairs else "prompt and completion"
    lines = lines or [f"Name the {wanted} in data.columns. Each is a column, or a path into one, as in reply.text."]
    others = [name for name in names if COLUMNS(name) != "text"]
    if len(others) < len(names) and all(map(is_about_the_row, others)) and not (pairs or error.readings):
        lines.append(f"If this is plain text without answers, set data.ignore: [{', '.join(map(as_yaml, others))}]")
    return "\n".join(lines), offered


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


def _readings(sample: Sample, pairs: bool) -> Iterator[Shape]:
    found = by_name(sample.first)
    beside = [name for part in found if part in BESIDE_A_PROMPT or part.startswith(OPTION_PART) for name in found[part]]
    readings = likely(sample, beside, found["input"] + found["passage"], pairs=pairs)
    yield from (with_named_parts(each, sample.first, BESIDE_A_PROMPT) for each in readings)
    if pairs:
        return
    has_labels = any(
        each.is_usable and each.holds in ("labels", "flag", "verdict", "list") for each in sample.columns()
    )
    if not (has_labels or found["prompt"] or any(each.hint == "label" for each in sample.columns())):
        yield from ({"text": name} for name in found["text"][:1])
    lists = [name for name, cell in sample.first.items() if isinstance(cell, list)]
    if not readings and len(lists) == 1 and _alternates(sample.first[lists[0]]):
        yield with_named_parts({"messages": lists[0]}, sample.first, BESIDE_A_PROMPT)


def _alternates(cell: Any) -> bool:
    """Whether a cell is a list that can be read as a conversation of at least one exchange."""
    try:
        return isinstance(cell, list) and any(ROLES(turn.get("role")) == "assistant" for turn in listed_turns(cell, ""))
    except (RowError, AttributeError):
        return False


def _as_setting(reading: Shape, cells: Cells) -> Shape:
    """A reading as `data.columns` takes it, where one path lists the columns of the options."""
    shape = {part: place for part, place in reading.items() if not part.startswith(OPTION_PART)}
    letters = [own[0] for part, own in by_name(cells).items() if part.startswith(OPTION_PART)]
    if letters and "prompt" in shape:
        shape.setdefault("options", f"[{', '.join(json.dumps(name, ensure_ascii=False) for name in letters)}]")
    return shape


def _tried(shape: Shape, sample: Sequence[Cells], read: Reader) -> str | None:
    """A sentence that shows the first example under this shape, or None if too few of the rows convert."""
    records = []
    for cells in sample:
        try:
            records.append(read(shape, cells))
        except RowError as error:
            if error.fatal:
                return None
    if len(records) < USABLE_SHARE * len(sample):
        return None
    first: Any = records[0]
    prompt, answer = (quoted(text, 120) for text in gist(first))
    if "text" in first:
        return f"That trains on all of {prompt}."
    worse = f" rather than {quoted(first['rejected'][-1]['content'], 120)}" if "rejected" in first else ""
    return f"That trains {answer}{worse} as the answer to {prompt}."


def as_yaml(name: str) -> str:
    is_word = re.fullmatch(r"[A-Za-z_]\w*", name) and name.lower() not in _YAML_KEYWORDS
    return name if is_word else json.dumps(name, ensure_ascii=False)
