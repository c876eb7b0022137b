"""Works out which column of a row holds what: from the settings, from the columns' names, or from what they hold.

The result is a `Shape`, which maps each part of a record to a column or a JMESPath expression, as in {"prompt":
"question", "completion": "reply.text"}. `detect` goes through these steps:

- If `data.columns` is set, it is used as given, and nothing is inferred.
- Column names are looked up in the synonym tables of `shapes/dialects.py`. A name with other common meanings, such as
  "article" or "options", counts only if the cell looks the part.
- The reading that the names give stands only if no other fits the columns' content as well (`readings.py`).
- If the names give none, the cells are searched for chat turns, as in a log, and then for texts with labels.
- A text column is plain text to train on, if all the other columns are metadata or ignored.

Training on the wrong column would fail silently, so ambiguity is never resolved by a guess. It raises a `ShapeError`
with the possible readings, and the user has to name the columns.
"""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from tunegate.config.data import Columns
from tunegate.data.columns.paths import Cells, Shape, columns_in, locate
from tunegate.data.columns.profiles import Sample
from tunegate.data.columns.readings import is_plain_text, is_still_likeliest, labelled_texts, rivals
from tunegate.data.shapes.dialects import (
    COLUMNS,
    RARER_COLUMNS,
    RIGHT_OPTION,
    ROLES,
    TURN_KEYS,
    is_about_the_row,
    plain,
)
from tunegate.data.shapes.options import OPTION_PART, option_columns, options_in
from tunegate.data.shapes.turns import ANSWERING, role_of, turns_in
from tunegate.wording import did_you_mean, first_few

BESIDE_A_PROMPT = ("input", "passage", "options", "system", "history", "tools")
# The names of metadata columns. Next to `text`, any other column might be its answer.
_ABOUT_THE_PAIR = re.compile("chosen|rejected|score|rating|margin")
_CHAIN_OF_THOUGHT = re.compile(r"(?<![a-z])cot(?![a-z])|chain_?of_?thought")
_SHORTEST_PASSAGE = 20
HELD = {"id": "ids", "date": "dates", "flag": "flags", "verdict": "verdicts", "labels": "a few repeated values"}
HELD |= {"words": "single words", "list": "lists", "prose": "prose", "nothing": "nothing"}
_REQUIRED = ("prompt", "completion", "messages", "text", "chosen", "rejected")


class ShapeError(Exception):
    """The columns do not say, or do not say clearly, what to train on.

    `readings` are the candidate shapes. `needs_advice` means that the message has no remedy yet, so the caller adds one
    from `advice.py`.
    """

    def __init__(self, message: str, *readings: Shape, needs_advice: bool = False) -> None:
        super().__init__(message)
        self.readings = readings
        self.needs_advice = needs_advice or bool(readings)

    @property
    def ambiguous(self) -> bool:
        return len(self.readings) > 1


def by_name(cells: Cells) -> dict[str, list[str]]:
    """For each part of a record, the columns whose names say that they hold it."""
    found = {part: list[str]() for part in (*COLUMNS.meanings.values(), *RARER_COLUMNS.meanings.values())}
    options = option_columns(list(cells))
    others = tuple(name for name in cells if name not in options.values())
    found |= {
        part: [name for name in own if _may_be(part, cells[name])] for part, own in RARER_COLUMNS.among(others).items()
    }
    found |= {part: sorted(own, key=others.index) for part, own in COLUMNS.among(others).items()}
    if (options or found["options"]) and not found["completion"]:
        found["completion"] = RIGHT_OPTION.among(others).get("completion", [])[:1]
    return found | {f"{OPTION_PART}{letter}": [name] for letter, name in options.items()}


def with_named_parts(shape: Shape, cells: Cells, parts: Sequence[str]) -> Shape:
    """The shape, with each of these parts that it lacks and that another column is called after."""
    read = {name for place in shape.values() for name in columns_in(place, cells)}
    found = by_name({name: cell for name, cell in cells.items() if name not in read})
    wanted = [part for part in parts if "prompt" in shape or ("messages" in shape and part in ("system", "tools"))]
    return shape | {part: found[part][0] for part in wanted if found[part] and part not in shape}


def _may_be(part: str, cell: Any) -> bool:
    """Whether a cell's content confirms an ambiguous column name: "article" may be a passage or a product number."""
    if not cell:
        return part != "messages"
    if part == "passage":
        return len(str(cell)) >= _SHORTEST_PASSAGE
    if part == "options":
        return options_in(cell) is not None and len(str(cell)) > 5
    return part != "messages" or bool(turns_in(cell))


def detect(sample: Sample, columns: Columns | None, ignore: Collection[str], *, pairs: bool = False) -> Shape:
    """The shape of the rows that have these columns. `ignore` has those that other settings explain."""
    cells, names = sample.first, sample.names
    if columns and bool(columns.chosen) != pairs:
        wanted = "needs chosen and rejected" if pairs else "takes no chosen and rejected. For those, set method: dpo"
        raise ShapeError(f"the pipeline's method {wanted}.\nCorrect data.columns.")
    if columns and columns.lacks_answer:
        raise ShapeError("these rows need their answers.\nName that column as completion in data.columns.")
    if columns:
        return configured(names, columns)
    found = by_name(cells)
    if pairs:
        return _pair(cells, found, ignore)
    if found["chosen"] and found["rejected"] and not (found["completion"] or found["messages"]):
        one_side = ({"prompt": found["prompt"][0]} if found["prompt"] else {}) | {"completion": found["chosen"][0]}
        raise ShapeError(
            "these are preference pairs.\nSet method: dpo, or train on one side.",
            with_named_parts(one_side, cells, BESIDE_A_PROMPT),
        )
    _require_whole_conversations(cells, found)
    if any(_ends_in_an_answer(cells[name]) for name in found["messages"]):
        found["completion"] = list(filter(COLUMNS, found["completion"]))
    if found["messages"] and found["completion"]:
        prompt, answer = found["messages"][0], found["completion"][0]
        if not _is_response(cells[answer]) or _ends_in_an_answer(cells[prompt]):
            problem = f"{listed([answer])} may or may not be the answer to {listed([prompt])}."
            readings = {"prompt": prompt, "completion": answer}, {"messages": prompt}
            raise ShapeError(problem, *(with_named_parts(each, cells, BESIDE_A_PROMPT) for each in readings))
        return _one_each(found | {"prompt": found["messages"]}, "prompt", "completion", "system", "tools")
    if found["messages"] and _is_a_text_to_work_on(cells, found, ignore):
        raise ShapeError(f"no answer column among {listed(names)}.", needs_advice=True)
    if found["messages"]:
        is_request = not _ends_in_an_answer(cells[found["messages"][0]])
        return (is_request and _by_content(cells, found)) or _one_each(found, "messages", "system", "tools")
    if found["completion"]:
        if not found["prompt"] and found["input"] and found["text"]:
            found["prompt"] = found["text"] + found["input"]
            found["input"] = []
        for stand_in in ("input", "text"):
            if not found["prompt"]:
                found["prompt"] = found[stand_in]
                found[stand_in] = []
        if found["prompt"]:
            return _by_names(sample, found, ignore)
    if shape := _by_content(cells, found):
        return shape
    beside = [name for part in BESIDE_A_PROMPT for name in found[part] if found["prompt"] or part != "input"]
    if not found["completion"] and (shape := labelled_texts(sample, [*ignore, *beside])):
        found |= {part: [name] for part, name in shape.items()}
        found["input"] = [name for name in found["input"] if name != shape["prompt"]]
        return _by_names(sample, found, ignore)
    if found["text"] and is_plain_text(found["text"][0], sample, ignore):
        return _one_each(found, "text")
    raise ShapeError(_what_is_missing(sample, found), needs_advice=True)


def _what_is_missing(sample: Sample, found: dict[str, list[str]]) -> str:
    profiles, among = list(map(sample.column, sample.names)), f"column among {listed(sample.names)}"
    has_labels = any(each.hint == "label" for each in profiles)
    if empty := [each.place for each in profiles if each.hint in ("text", "prompt", "label") and not each.values]:
        return f"no prompt or answer {among}, since the first rows have nothing in {listed(empty)}."
    if found["completion"] or (has_labels and not any(each.is_varied for each in profiles)):
        return f"no prompt {among}."
    if not found["prompt"] + found["input"] + found["text"]:
        return f"no prompt or answer {among}."
    return f"cannot be sure of the answer {among}." if has_labels else f"no answer {among}."


def _by_names(sample: Sample, found: dict[str, list[str]], ignore: Collection[str]) -> Shape:
    """The reading with the columns in `found`, unless the columns' content speaks for another."""
    unnamed = (sample.column(name) for name in sample.names if not (COLUMNS(name) or name in ignore))
    thoughts = [] if found["reasoning"] else [c.place for c in unnamed if (c.hint, c.holds) == ("reasoning", "prose")]
    found["reasoning"] += [name for name in thoughts if _CHAIN_OF_THOUGHT.search(plain(name))]
    found["prompt"].sort(key=lambda name: not sample.column(name).is_varied)
    options = [part for part in found if part.startswith(OPTION_PART)]
    shape = _one_each(found, "prompt", "completion", "reasoning", *BESIDE_A_PROMPT, *options)
    if thoughts and "reasoning" not in shape:  # a reviewer may have thoughts too
        problem = f"{listed(thoughts[:1])} may or may not be the reasoning that leads to the answer."
        raise ShapeError(problem, shape | {"reasoning": thoughts[0]}, shape)
    are_turns = any(turns_in(sample.first[shape[part]]) for part in ("prompt", "completion"))
    if not are_turns and (others := rivals(shape, sample, ignore)[:3]):
        differing = [shape[part] for part in shape if any(other.get(part) != shape[part] for other in others)]
        differing += [name for other in others for name in other.values() if name not in shape.values()]
        held = "; ".join(
            f"{listed([name])} holds {HELD[sample.column(name).holds]}" for name in dict.fromkeys(differing)
        )
        readings = [shape, *others] if is_still_likeliest(shape, others, sample) else [*others, shape]
        raise ShapeError(f"the columns can be read in more than one way: {held}.", *readings)
    return shape


def text_column(names: Sequence[str], columns: Columns | None, usual: Sequence[str]) -> str:
    """The one column of text that a method reads, whatever other columns there are."""
    if columns and not columns.text:
        raise ShapeError("the pipeline's method reads one column of text.\nName it as in data.columns: {text: COLUMN}")
    if columns:
        return configured(names, columns)["text"]
    found = [name for name in names if plain(name) in usual]
    if not found:
        raise ShapeError(f"no column of text among {listed(names)}.\nName it as in data.columns: {{text: COLUMN}}")
    return _one_each({"text": found}, "text")["text"]


def _require_whole_conversations(cells: Cells, found: dict[str, list[str]]) -> None:
    roles = [
        name
        for name in TURN_KEYS.among(tuple(cells)).get("role", ())
        if ROLES(cells[name]) in ("system", "user", "assistant")
    ]
    if set(map(plain, roles)) - {"author"} and not (found["messages"] or found["completion"]):
        raise ShapeError(
            f"each row is one message, with its role in {listed(roles[:1])}, and not a whole conversation.\n"
            'Group them into one row for each conversation, as {"messages": [{"role": …, "content": …}, …]}.'
        )


def _is_a_text_to_work_on(cells: Cells, found: dict[str, list[str]], ignore: Collection[str]) -> bool:
    """Whether a dialogue is prose beside another column, which may be its summary or its label."""
    dialogue = cells[found["messages"][0]]
    known = {name for own in found.values() for name in own}
    is_prose = isinstance(dialogue, str) and dialogue.lstrip()[:1] not in ("[", "{", "<", "")
    return is_prose and any(name not in known and name not in ignore and not is_about_the_row(name) for name in cells)


def _is_response(cell: Any) -> bool:
    return any(role_of(turn) in ANSWERING for turn in (turns_in(cell) or [])[:1])


def _ends_in_an_answer(cell: Any) -> bool:
    return any(role_of(turn) in ANSWERING for turn in (turns_in(cell) or [])[-1:])


def _has_a_prompt(cell: Any) -> bool:
    return "user" in map(role_of, turns_in(cell) or [])


def _by_content(cells: Cells, found: dict[str, list[str]]) -> Shape | None:
    """The shape of a row that has its conversation, or its request and response, under any names."""
    holding = [name for name in cells if turns_in(cells[name]) and name not in found["text"] + found["system"]]
    responses = [name for name in holding if _is_response(cells[name]) and not _has_a_prompt(cells[name])]
    requests = [name for name in holding if name not in responses and name not in found["history"]]
    answers, prompts = responses or found["completion"], requests or found["prompt"]
    if len(prompts) == len(answers) == 1 and prompts != answers:
        named = {"prompt": prompts, "completion": answers}
    elif len(requests) == 1 and not responses and _ends_in_an_answer(cells[requests[0]]):
        named = {"messages": requests}
    else:
        return None
    return _one_each(found | named, *named, "system", "tools")


def _pair(cells: Cells, found: dict[str, list[str]], ignore: Collection[str]) -> Shape:
    known = {name for own in found.values() for name in own}
    others = [name for name in cells if name not in known and name not in ignore and not is_about_the_row(name)]
    if found["rejected"] and not found["chosen"]:  # the usual columns hold the better answer
        whole = [name for name in found["messages"] if _ends_in_an_answer(cells[name])]
        found["chosen"] = whole or found["completion"]
        if whole:
            found["messages"] = []
    # Beside a prompt, `messages` is the chosen conversation once more. Alone, it is ShareGPT's prompt.
    for stand_in in ("messages", "input", "text"):
        if not found["prompt"]:
            found["prompt"] = found[stand_in]
            found[stand_in] = []
    if missing := [part for part in ("chosen", "rejected") if not found[part]]:
        raise ShapeError(f"no {' or '.join(missing)} column among {listed(list(cells))}.", needs_advice=True)
    if not found["prompt"] and (unknown := [name for name in others if not _ABOUT_THE_PAIR.search(plain(name))]):
        sides = {part: found[part][0] for part in ("chosen", "rejected")}
        with_prompt = with_named_parts({"prompt": unknown[0]} | sides, cells, BESIDE_A_PROMPT)
        raise ShapeError(f"{listed(unknown[:1])} may or may not be the prompt.", with_prompt, sides)
    return _one_each(found, "prompt", "chosen", "rejected", *BESIDE_A_PROMPT)


def configured(names: Sequence[str], columns: Columns) -> Shape:
    chosen = {}
    for part, wanted in columns.by_part().items():
        if place := locate(wanted, names):
            chosen[part] = place
        elif (setting := part.partition(".")[0]) in _REQUIRED:
            advice = f"Correct data.columns.{setting}.{did_you_mean(wanted, names)}"
            raise ShapeError(f"no column {listed([wanted])} among {listed(names)}.\n{advice}")
    return chosen


def _one_each(found: dict[str, list[str]], *parts: str) -> Shape:
    """The shape with one column for each of these parts that has any. Several candidates raise a ShapeError."""
    chosen = {part: found[part][0] for part in parts if found[part]}
    for part in chosen:
        if len(found[part]) > 1:
            readings = (chosen | {part: name} for name in found[part])
            raise ShapeError(f"any of {listed(found[part])} could be the {part}.", *readings)
    return chosen


def listed(names: Sequence[str]) -> str:
    return first_few([json.dumps(name[:60], ensure_ascii=False) for name in names], 20)
