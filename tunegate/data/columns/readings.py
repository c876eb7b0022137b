"""Ranks the possible readings of a table by what its columns hold. A name is only a hint, which breaks ties.

A reading is a `Shape` with a prompt and an answer. Varied prose fits a prompt best. Anything fits an answer except an
id, a date or a verdict, which are about a row.
"""

from collections.abc import Collection, Iterator

from tunegate.config.data import FIELD
from tunegate.data.columns.paths import Shape
from tunegate.data.columns.profiles import FEWEST_ROWS, NUMBER, Column, Sample
from tunegate.data.shapes.dialects import COLUMNS, HINTS, is_about_the_row, plain

_ANSWERS = ("completion", "label")
_PROMPTS = ("prompt", "text")
_ABOUT_A_ROW, _CLASSES = ("id", "date"), ("labels", "flag")
_ADVISED = 3


def rivals(shape: Shape, sample: Sample, ignore: Collection[str]) -> list[Shape]:
    """The readings that fit at least as well as the one that the names give."""
    if len(sample.rows) < FEWEST_ROWS:
        return []
    read = {part: sample.column(place) for part, place in shape.items()}
    unread = [each for each in _flat(sample, [*shape.values(), *ignore]) if each.is_usable]
    changes = [*_other_answers(read, unread), *_other_prompts(read, unread)]
    found = [{part: place for part, place in shape.items() if place not in each.values()} | each for each in changes]
    # An id or a date is no part of a conversation whose prompt is a whole message.
    stray = [part for part, each in read.items() if part not in ("prompt", "completion") and each.holds in _ABOUT_A_ROW]
    if stray and _is_message(read["prompt"]):
        found.append({part: place for part, place in shape.items() if part not in stray})
    return found


def is_still_likeliest(shape: Shape, others: list[Shape], sample: Sample) -> bool:
    """Whether a reading beats its rivals: a question may well ask for a date or a verdict, and have a category."""
    is_asked = COLUMNS(shape["prompt"]) == "prompt" and sample.column(shape["completion"]).holds in ("date", "verdict")
    return is_asked and all(
        each["prompt"] == shape["prompt"] and plain(each["completion"]) != "label" for each in others
    )


def _other_prompts(read: dict[str, Column], unread: list[Column]) -> Iterator[Shape]:
    prompt, answer = read["prompt"], read["completion"]
    asked = [each for part, each in read.items() if part not in ("completion", "reasoning", "system")]
    texts = [each for each in unread if _is_message(each) and not (each.contains(prompt) and each.contains(answer))]
    if prompt.holds in _ABOUT_A_ROW:
        texts += [each for each in read.values() if each is not answer and each.holds == "prose" and each.is_varied]
    if prompt.holds in _ABOUT_A_ROW or not any(each.is_varied for each in asked):
        is_instruction = prompt.holds == "prose" and "input" not in read
        yield from ({"input" if is_instruction else "prompt": each.place} for each in texts)
        if _is_message(answer) and prompt.holds != "prose":  # the wrong way round
            labels = [each for each in (*unread, *read.values()) if each.is_usable and each.holds in _CLASSES]
            yield from ({"prompt": answer.place, "completion": each.place} for each in labels)
    elif COLUMNS(prompt.name) == "text" or not any(map(_is_message, asked)):
        is_handle = is_about_the_row(prompt.name)
        yield from ({"prompt": each.place} for each in texts if is_handle or each.hint in _PROMPTS)


def _other_answers(read: dict[str, Column], unread: list[Column]) -> Iterator[Shape]:
    """Beside a question, a column of labels only sorts the rows. Beside a mere text, it may well be the answer."""
    answer, beside = read["completion"], [each for part, each in read.items() if part not in ("prompt", "completion")]
    others = [each for each in unread if not each.is_twin_of(answer)]
    classes = [each for each in others if each.holds in _CLASSES]
    is_extracted = any(each.contains(answer) for each in (read["prompt"], *beside))
    if answer.holds in (*_ABOUT_A_ROW, "verdict") and not is_extracted:
        others += [each for each in beside if answer.holds != "verdict" and _is_message(read["prompt"])]
        others = [each for each in others if each.is_usable and each.holds not in _ABOUT_A_ROW]
        if answer.holds != "verdict" and read["prompt"].is_usable and read["prompt"].holds in _CLASSES:
            texts = (each for each in beside if each.holds == "prose" and each.is_varied)
            yield from ({"prompt": each.place, "completion": read["prompt"].place} for each in texts)
    elif COLUMNS(read["prompt"].name) == "text":
        others = [
            each for each in classes if each.hint == "label" or (answer.holds == "words" and not each.is_metadata)
        ]
    else:
        others = [each for each in classes if answer.holds == "flag" and plain(each.name) == "label"]
    yield from ({"completion": each.place} for each in sorted(others, key=_rank))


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
    others = [each for each in columns if each not in (*texts, *classes) and not each.is_twin_of(labels)]
    if any(map(_may_matter, others)):
        return None
    repeats = len(set(labels.values)) <= 0.9 * len(labels.values) or is_small
    is_filled = 2 * len(labels.values) > len(labels.cells)
    fits = repeats and is_filled and labels.holds not in ("list", "date", "id")
    return {"prompt": texts[0].place, "completion": labels.place} if fits else None


def texts_with_sets(sample: Sample, taken: Collection[str], *, any_layout: bool) -> Shape | None:
    """The reading of a table that has one column of texts, and beside it only their sets of labels.

    Those are one column of lists. With `any_layout`, they may also be any one column, or one of flags for each label.
    """
    columns = [each for each in _flat(sample, taken) if each.holds not in _ABOUT_A_ROW or each.hint in _ANSWERS]
    texts = [each for each in columns if _is_message(each) and each.hint not in _ANSWERS]
    texts = [each for each in texts if each.hint in _PROMPTS] or texts
    others = [each for each in columns if each not in texts]
    flags = [each for each in others if each.holds in ("flag", "nothing")]
    cells = [each for each in others if each not in flags and not each.is_metadata]
    if len(texts) != 1:
        return None
    if len(cells) == 1 and (cells[0].holds == "list" or (any_layout and (cells[0].hint in _ANSWERS or not flags))):
        return {"prompt": texts[0].place, "completion": cells[0].place}
    if any_layout and len(flags) > 1 and not cells:
        return {"prompt": texts[0].place} | {f"{FIELD}{each.place}": each.place for each in flags}
    return None


def is_plain_text(text: str, sample: Sample, ignore: Collection[str]) -> bool:
    """Whether every other column is metadata, by its name and by its content."""

    def is_metadata(name: str) -> bool:
        column = sample.column(name)
        if name not in sample.places or not column.is_usable or len(sample.rows) < FEWEST_ROWS:
            return is_about_the_row(name)
        may_be_an_answer = column.holds in ("labels", "flag", "verdict", "prose") and not column.is_split
        return is_about_the_row(name) and (not may_be_an_answer or (column.holds == "prose" and "title" in plain(name)))

    return all(name == text or name in ignore or is_metadata(name) for name in sample.names)


def likely(sample: Sample, beside: Collection[str], stand_ins: list[str], *, pairs: bool) -> list[Shape]:
    """The readings to advise, best first, if the names do not give one. `stand_ins` may be the prompt if none is."""
    free = [each for each in sample.columns() if each.place not in beside and not each.is_split]
    has_own_answers = any(each.hint in _ANSWERS for each in free)
    usable = [each for each in free if each.is_usable and not (each.hint == "guess" and has_own_answers)]
    columns = [each for each in usable if not each.is_metadata and each.hint != "reasoning"]
    sides = [[each for each in columns if side in (each.hint, _first_hint(each))] for side in ("chosen", "rejected")]
    others = [each for each in columns if each.hint not in _ANSWERS and not (pairs and each in sides[0] + sides[1])]
    named = [each for each in others if each.hint in _PROMPTS and each.is_varied and each.holds != "list"]
    named.sort(key=lambda each: (each.holds != "prose", each.hint != "prompt"))
    prompts = named or list(filter(_is_message, others)) or list(map(sample.column, stand_ins))
    if pairs:
        if len(sides[0]) == len(sides[1]) == len(prompts) == 1:
            return [{"prompt": prompts[0].place, "chosen": sides[0][0].place, "rejected": sides[1][0].place}]
        return []
    if not prompts:
        return []
    rest = [each for each in columns if each is not prompts[0]]
    found = _with_answers(prompts[0], rest, sample, is_named=bool(named))
    # Beside a mere text, even a column that is called like metadata may be the label.
    classes = [each for each in usable if each.holds == "labels" and prompts[0].hint == "text"]
    return found or [{"prompt": prompts[0].place, "completion": each.place} for each in classes[:_ADVISED]]


def _with_answers(prompt: Column, others: list[Column], sample: Sample, *, is_named: bool) -> list[Shape]:
    """The likely readings with this prompt. `is_named` says that its name agrees."""
    hinted = [each for each in others if each.hint in _ANSWERS]
    rest = [each for each in others if each.hint not in _ANSWERS]
    texts = list(filter(_is_message, rest))
    start = {"prompt": prompt.place}
    if [each.hint for each in texts] == ["input"]:
        start["input"] = texts.pop().place
    elif hinted and (spans := [each for each in rest if each.holds in ("words", "labels") and prompt.contains(each)]):
        start["input"] = spans[0].place  # such as the aspect that a sentiment is about
        rest.remove(spans[0])
    if replies := list(filter(_is_message, hinted)):
        return [start | {"completion": each.place} for each in replies[:_ADVISED]]
    labelled = [start | {"completion": _answer_place(each, sample)} for each in _labels(hinted, rest)[:_ADVISED]]
    if not texts:
        return labelled or [start | {"completion": each.place} for each in rest if len(rest) == 1]
    # A second column of prose may be the prompt, or the answer.
    is_answer = len(texts) == 1 and (is_named or (_asks(prompt) and not _asks(texts[0])))
    replied = [start | {"completion": each.place} for each in texts if is_answer and each.hint in (None, "text")]
    if not hinted:
        return replied
    return labelled + (replied or [labelled[0] | {"prompt": each.place} for each in texts[:1]])


def _labels(hinted: list[Column], others: list[Column]) -> list[Column]:
    """The columns that may be the labels, best first. A flag or a guess counts only if nothing else does."""
    classes = hinted + [each for each in others if each.holds in ("labels", "list", "flag", "verdict")]
    best = [
        each for each in classes if each in hinted or not (each.holds in ("flag", "verdict") or each.hint == "guess")
    ]
    return sorted(_by_name_not_number(best or classes), key=_rank)


def _flat(sample: Sample, taken: Collection[str]) -> list[Column]:
    """The columns that are still free, less nested ones, marks of the split and a model's own guesses."""
    columns = (sample.column(name) for name in sample.names if name in sample.places and name not in taken)
    return [each for each in columns if each.hint != "guess" and not each.is_split]


def _is_message(column: Column) -> bool:
    return column.holds == "prose" and column.is_varied and column.hint != "reasoning"


def _may_matter(column: Column) -> bool:
    """Whether a column has words, which the label may depend on or be corrected by. Flags are asked about later."""
    words = {value for value in column.values if not NUMBER.fullmatch(value) and value not in ("[]", "{}")}
    is_constant = len(set(column.cells)) == 1
    return bool(words) and not is_constant and column.holds not in ("flag", "verdict")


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
