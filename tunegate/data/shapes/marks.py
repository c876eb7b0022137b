"""Side columns that change what a row means, such as its split, a rating or an image.

Each is either honoured, or reported by name in a remark or an error.
"""

from collections.abc import Sequence
from typing import Any

from tunegate.data.accounting import MARKED_BAD, MARKED_TEST, RowError, unsure
from tunegate.data.shapes.columns import BESIDE_A_PROMPT, Cells, Shape, by_name, cell_at
from tunegate.data.shapes.content import Remark
from tunegate.data.shapes.dialects import COLUMNS, MARKS, MEDIA_PLACEHOLDER, SPLITS, VERDICTS, squashed
from tunegate.data.shapes.options import OPTION_PART
from tunegate.data.shapes.values import as_flag, as_text
from tunegate.records import Record, strings
from tunegate.wording import quoted

MARK, BAD_MARK = "mark", "bad mark"
"""The parts of a row that say whether its answer is good, or whether it is bad, for a method that learns from both."""
_THUMBS = {"👍": True, "👎": False, "-1": False, "-1.0": False}
_SHORTEST_PASSAGE = 30


class Marks:
    """The unread columns of rows that have one shape, sorted by what they may mean."""

    def __init__(
        self, unread: Sequence[str], shape: Shape, sample: Sequence[Cells], *, is_configured: bool, is_training: bool
    ) -> None:
        """With `is_configured` (`data.columns` is set), an unread part of the prompt is a remark and not an error."""
        self._is_configured = is_configured
        self._named = dict(MARKS.among(tuple(unread)))
        flags = self._named.pop("flags", [])
        pair_flags = flags if "chosen" in shape else []  # on a preference pair, a loss mask keeps or drops the row
        self._named["is_good"] = self._of("is_good") + pair_flags
        # A column that is called "subset" may as well name a department, of which one is "dev".
        subsets = [name for name in self._of("subset") if all(split_of(cells[name]) for cells in sample)]
        self._splits = [*self._of("split"), *subsets, *_nested_splits(unread, sample)] if is_training else []
        self._named |= {"split": [], "subset": []} | ({} if is_training else {"is_test": [], "is_train": []})
        filled = {
            name: [cells[name] for cells in sample if not _is_empty(cells[name])]
            for name in self._of("label", "rating")
        }
        distinct = {name: len(set(map(_spelt, values))) for name, values in filled.items()}
        # A label is a class if it has more than two values, or if the answers are those two values by other names.
        self._named["label"] = [
            name for name in self._of("label") if distinct[name] <= 2 and not _names_the_answer(name, shape, sample)
        ]
        self._ratings = [name for name in self._of("rating") if distinct[name] > 1]
        if "chosen" in shape:  # a pair says by itself which answer is bad
            self._named["rating"] = self._ratings = []
        if shape.keys() & {MARK, BAD_MARK}:
            self._named |= {"is_good": [], "is_bad": [], "label": [], "rating": []}
            self._ratings = []
        self._is_like_kto = shape.get("completion", "completion") == "completion" and "chosen" not in shape

        parts = {
            name: part for part, names in by_name({name: sample[0][name] for name in unread}).items() for name in names
        }
        self._parts = {name: f"its {part}" for name, part in parts.items() if part in BESIDE_A_PROMPT}
        self._parts |= {name: "an option" for name, part in parts.items() if part.startswith(OPTION_PART)}
        self._parts |= dict.fromkeys(self._of("calls"), "a tool call")
        passages = [name for name in unread if parts.get(name) in (None, "text") and _is_passage(name, shape, sample)]
        self._parts |= dict.fromkeys(passages, "a passage")
        self._guessed = {name for name in passages if not COLUMNS(name)}

    def __bool__(self) -> bool:
        return bool(self._parts or self._splits or any(self._named.values()))

    def require_usable(self, cells: Cells) -> None:
        """Leave out a row that is marked as test data, or as a bad answer."""
        tests = [place for place in self._splits if split_of(cell_at(place, cells)) == "test"]
        tests += [name for name in self._of("is_test") if as_flag(cells[name])]
        if tests := tests + [name for name in self._of("is_train") if as_flag(cells[name]) is False]:
            raise RowError(MARKED_TEST, f"{_says(tests[0], cells)}. {_how_to_ignore(tests[0])}")
        bad = [name for name in self._of("is_good") if verdict_of(cells[name]) is False]
        bad += [name for name in self._of("is_bad") if verdict_of(cells[name])]
        bad += [name for name in self._of("rating") if self._is_a_thumb_down(cells[name])]
        for name in (name for name in self._of("label") if verdict_of(cells[name]) is False):
            if not (self._is_like_kto and _spelt(cells[name]) == "false"):
                raise unsure(
                    f"{_says(name, cells)}, which may mark the answer as bad.\n"
                    f"To leave out such rows, name it as label in data.columns. {_how_to_ignore(name)}."
                )
            bad.append(name)
        if bad:
            raise RowError(MARKED_BAD, _says(bad[0], cells))

    def require_complete(self, cells: Cells, record: Record, remark: Remark) -> None:
        """Refuse a record that lacks something which its row has, and which the answer may depend on."""
        for name in (name for name in self._of("media") if not _is_empty(cells[name])):
            problem = f'has a picture or a sound in "{name}", and only text is trained. {_how_to_ignore(name)}'
            if not self._is_configured or any(map(MEDIA_PLACEHOLDER.search, strings(record))):
                raise RowError("not_text", problem)
            remark(f"it {problem}")
        for name, what in self._parts.items():
            if not (_is_empty(cells[name]) or _is_within(cells[name], record)):
                problem = f'"{name}" seems to hold {what}, and is not read'
                if not (self._is_configured or name in self._guessed):
                    raise unsure(
                        f"{problem}.\nPut it into the conversation, or into data.columns. {_how_to_ignore(name)}."
                    )
                remark(f"{problem}. Name it in data.columns. {_how_to_ignore(name)}")
        for name in self._ratings:
            if _is_number(cells[name]) or verdict_of(cells[name]) is False:
                remark(f'"{name}" may rate the answer, which is trained whatever it says. {_how_to_ignore(name)}')

    def _is_a_thumb_down(self, cell: Any) -> bool:
        """Whether a rating is a thumbs-down. Never with `data.columns`, where it may rate a product, as in a review."""
        return verdict_of(cell) is False and not _is_number(cell) and not self._is_configured

    def _of(self, *meanings: str) -> list[str]:
        return [name for meaning in meanings for name in self._named.get(meaning, ())]


def split_of(cell: Any) -> str | None:
    """`train` or `test`, if a cell says so, or starts so as in test_sft."""
    return SPLITS(cell) or SPLITS(_spelt(cell).partition("_")[0])


def verdict_of(cell: Any) -> bool | None:
    """Whether a cell says good or bad, if it says either."""
    flag = as_flag(cell)
    word = VERDICTS(cell)
    if flag is not None:
        return flag
    if word:
        return word == "good"
    return _THUMBS.get(_spelt(cell))


def _names_the_answer(name: str, shape: Shape, sample: Sequence[Cells]) -> bool:
    """Whether a two-valued column maps one to one onto the answers, and so is a class and not a quality mark."""
    pairs = {(_spelt(cells.get(shape.get("completion", ""))), _spelt(cells[name])) for cells in sample}
    return len(pairs) == len(dict(pairs)) == 2 < len(sample)


def _nested_splits(unread: Sequence[str], sample: Sequence[Cells]) -> list[str]:
    """The paths to a mark of the split among a row's metadata."""
    objects = ((name, cells[name]) for cells in sample for name in unread if isinstance(cells[name], dict))
    return sorted(
        {f"{name}.split" for name, cell in objects if "split" in cell and name.isascii() and name.isidentifier()}
    )


def _spelt(cell: Any) -> str:
    return str(cell).strip().lower()


def _is_number(cell: Any) -> bool:
    return _spelt(cell)[-1:].isdigit()


def _says(name: str, cells: Cells) -> str:
    return f'"{name}" is {quoted(as_text(cell_at(name, cells)), 40)}'


def _how_to_ignore(name: str) -> str:
    return f"If it has no bearing, set data.ignore: [{name}]"


def _is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.strip() in ("", "[]", "{}", "null", "None")
    return cell is None or cell != cell or (isinstance(cell, list | dict) and not cell)


def _is_within(cell: Any, record: Record) -> bool:
    """Whether all of a cell's text is in the record, as when a column repeats a part of the conversation."""
    text = "\n".join(strings(record))
    pieces = [cell]
    while pieces:
        piece = pieces.pop()
        if isinstance(piece, dict):
            pieces += [value for key, value in piece.items() if key not in ("role", "type", "id")]
        elif isinstance(piece, list):
            pieces += piece
        elif isinstance(piece, str) and as_text(piece).strip() not in text:
            return False
    return True


def _is_passage(name: str, shape: Shape, sample: Sequence[Cells]) -> bool:
    """Whether, in most rows, a column has the answer in a longer text, and is no copy of the whole row."""

    def has_the_answer(text: Any, prompt: Any, answer: Any) -> bool:
        if not all(isinstance(cell, str) and cell for cell in (text, prompt, answer)):
            return False
        is_longer = len(text) >= max(_SHORTEST_PASSAGE, len(answer) + 10)
        return is_longer and answer in text and answer not in prompt and prompt not in text

    if squashed(name) in ("explanation", "rationale"):
        return False
    places = name, shape.get("prompt", ""), shape.get("completion", "")
    return 2 * sum(has_the_answer(*map(cells.get, places)) for cells in sample) > len(sample)
