"""Ranks the possible readings of a table by what its columns hold. A name is only a hint, which breaks ties.

A reading is a `Shape` with a prompt and an answer. Varied prose fits a prompt best. Anything fits an answer except an
id, a date or a verdict, which are about a row.
"""

from collections.abc import Collection, Iterator

from tunegate.data.shapes.dialects import COLUMNS, HINTS, plain
from tunegate.data.shapes.paths import Shape
from tunegate.data.shapes.profiles import FEWEST_ROWS, NUMBER, Column, Sample, is_about_the_row

_ANSWERS = ("completion", "label")
_PROMPTS = ("prompt", "text")


def rivals(shape: Shape, sample: Sample, ignore: Collection[str]) -> list[Shape]:
    """The readings that fit at least as well as the one that the names give."""
    prompt, answer = sample.column(shape["prompt"]), sample.column(shape["completion"])
    if len(sample.rows) < FEWEST_ROWS:
        return []
    unread = [each for each in _flat(sample, [*shape.values(), *ignore]) if each.is_usable]
    texts = [each for each in unread if _is_message(each) and not (each.contains(prompt) and each.contains(answer))]
    classes = [each for each in unread if each.holds in ("labels", "flag") and not each.is_twin_of(answer)]
    asked = {part: sample.column(place) for part, place in shape.items() if part not in ("completion", "reasoning")}
    is_labelled_text = COLUMNS(prompt.name) == "text"
    found = []

    if not any(each.is_varied for each in asked.values()):
        is_instruction = prompt.holds == "prose" and "input" not in shape
        found += [shape | {"input" if is_instruction else "prompt": each.place} for each in texts]
        if _is_message(answer) and prompt.holds != "prose":
            labels = [each for each in (*unread, prompt) if each.is_usable and each.holds in ("labels", "flag")]
            found += [{"prompt": answer.place, "completion": each.place} for each in labels]
    elif is_labelled_text or not any(map(_is_message, asked.values())):
        is_handle = is_about_the_row(prompt.name)
        found += [shape | {"prompt": each.place} for each in texts if is_handle or each.hint in _PROMPTS]

    if answer.holds in ("id", "date", "verdict") and not any(each.contains(answer) for each in asked.values()):
        others = [each for each in unread if each.holds not in ("id", "date") and not each.is_twin_of(answer)]
    elif is_labelled_text:
        others = [
            each for each in classes if each.hint == "label" or (answer.holds == "words" and not each.is_metadata)
        ]
    else:
        others = [each for each in classes if answer.holds == "flag" and plain(each.name) == "label"]
    found += [shape | {"completion": each.place} for each in sorted(others, key=_rank)]

    stray = [part for part, each in asked.items() if part != "prompt" and each.holds in ("id", "date")]
    if stray and _is_message(prompt):
        found.append({part: place for part, place in shape.items() if part not in stray})
    return found


def labelled_texts(sample: Sample, taken: Collection[str]) -> Shape | None:
    """The reading of an ordinary table: one column of texts and one of labels, as both their names and content say."""
    columns = [each for each in _flat(sample, taken) if each.values and not each.is_metadata]
    is_small = len(sample.rows) < FEWEST_ROWS
    classes = _by_name_not_number(
        [each for each in columns if each.hint in _ANSWERS or (each.is_usable and each.holds in ("labels", "list"))]
    )
    texts = [each for each in columns if each not in classes and _is_message(each)]
    texts = texts or [each for each in columns if each.hint in _PROMPTS and (each.is_varied or is_small)]
    if len(texts) != 1 or len(classes) != 1 or texts[0].hint not in (*_PROMPTS, "input") or classes[0].hint != "label":
        return None
    [labels] = classes
    repeats = len(set(labels.values)) <= 0.9 * len(labels.values) or is_small
    is_filled = 2 * len(labels.values) > len(labels.cells)
    fits = repeats and is_filled and labels.holds not in ("list", "date", "id")
    return {"prompt": texts[0].place, "completion": labels.place} if fits else None


def is_plain_text(text: str, sample: Sample, ignore: Collection[str]) -> bool:
    """Whether every other column is metadata, by its name and by its content."""

    def is_metadata(name: str) -> bool:
        column = sample.column(name)
        if name not in sample.places or not column.is_usable or len(sample.rows) < FEWEST_ROWS:
            return is_about_the_row(name)
        may_be_an_answer = column.holds in ("labels", "flag", "verdict", "prose") and not column.is_split
        return is_about_the_row(name) and (not may_be_an_answer or (column.holds == "prose" and "title" in plain(name)))

    return all(name == text or name in ignore or is_metadata(name) for name in sample.names)


def likely(sample: Sample, beside: Collection[str], stand_ins: list[str], *, pairs: bool) -> Iterator[Shape]:
    """The readings to advise, best first, if the names do not give one. `stand_ins` may be the prompt if none is."""
    found = [each for each in sample.columns() if each.place not in beside and not each.is_metadata]
    has_own_answers = any(each.hint in _ANSWERS for each in found)
    columns = [each for each in found if each.is_usable and not (each.hint == "guess" and has_own_answers)]
    sides = [[each for each in columns if side in (each.hint, _first_hint(each))] for side in ("chosen", "rejected")]
    columns = [each for each in columns if each.hint != "reasoning" and not (pairs and each in sides[0] + sides[1])]
    answers = [each for each in columns if each.hint in _ANSWERS]
    others = [each for each in columns if each not in answers]
    named = [each for each in others if each.hint in _PROMPTS and each.is_varied and each.holds != "list"]
    named.sort(key=lambda each: (each.holds != "prose", each.hint != "prompt"))
    prompts = named or list(filter(_is_message, others)) or list(map(sample.column, stand_ins))
    if not prompts:
        return
    prompt, rest = prompts[0], [each for each in others if each is not prompts[0]]
    if pairs:
        if len(sides[0]) == len(sides[1]) == len(prompts) == 1:
            yield {"prompt": prompt.place, "chosen": sides[0][0].place, "rejected": sides[1][0].place}
        return
    unread = list(filter(_is_message, rest))
    if not answers and len(unread) == 1 and unread[0].hint in (None, "text"):
        is_known_way_round = named or (_asks(prompt) and not _asks(unread[0]))
        answers, unread = unread if is_known_way_round else [], []
    elif not answers:
        answers = [each for each in rest if each.holds in ("labels", "list", "flag", "verdict")]
        answers = answers or [each for each in rest if len(rest) == 1 and not unread]
        answers = [each for each in answers if each.hint != "guess"] or answers
    # An unexplained column of prose might be the answer, so no label is advised while there is one.
    if [each.hint for each in unread] in ([], ["input"]):
        best = sorted(_by_name_not_number(list(filter(_is_message, answers)) or answers), key=_rank)
        start = {"prompt": prompt.place} | ({"input": unread[0].place} if unread else {})
        yield from (start | {"completion": _answer_place(each, sample)} for each in best[:3])


def _flat(sample: Sample, taken: Collection[str]) -> list[Column]:
    """The columns that are still free, less nested ones, marks of the split and a model's own guesses."""
    columns = (sample.column(name) for name in sample.names if name in sample.places and name not in taken)
    return [each for each in columns if each.hint != "guess" and not each.is_split]


def _is_message(column: Column) -> bool:
    return column.holds == "prose" and column.is_varied and column.hint != "reasoning"


def _asks(column: Column) -> bool:
    return 2 * sum(value.endswith(("?", "？")) for value in column.values) > len(column.values)


def _first_hint(column: Column) -> str | None:
    return HINTS(plain(column.name).partition("_")[0])


def _rank(column: Column) -> tuple[bool, bool, bool]:
    return column.holds in ("flag", "verdict"), column.hint not in _ANSWERS, column.is_metadata


def _by_name_not_number(columns: list[Column]) -> list[Column]:
    """Leave out the numbers of classes, or of a span's place, if another of these columns has the words for them."""

    def has_numbers(column: Column) -> bool:
        return all(NUMBER.fullmatch(value.strip("[]").partition(", ")[0]) for value in column.values)

    def stands_for(words: Column, numbers: Column) -> bool:
        are_constant = len(set(words.values)) == len(set(numbers.values)) == 1  # as at the top of a sorted file
        are_siblings = words.name.rpartition(".")[0] == numbers.name.rpartition(".")[0] != ""
        return not has_numbers(words) and (words.is_twin_of(numbers) or are_constant or are_siblings)

    return [each for each in columns if not (has_numbers(each) and any(stands_for(other, each) for other in columns))]


def _answer_place(column: Column, sample: Sample) -> str:
    """A list of labels is an answer as a whole. Any other list offers several answers, of which the first is taken."""
    is_set = column.hint != "completion" and any("," in value for value in column.values)
    if column.holds != "list" or is_set:
        return column.place
    return f"{sample.path_of(column)}[0]"
