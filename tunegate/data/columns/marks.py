"""Side columns whose meaning is sure, such as a row's split, a thumb down or an image.

Each is either honoured, or reported by name in a remark or an error. `flags.py` has those that are not sure.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

from tunegate.data.accounting import CUT_OFF, MARKED_BAD, MARKED_TEST, RowError, unsure
from tunegate.data.columns.detection import BESIDE_A_PROMPT, by_name
from tunegate.data.columns.paths import Cells, Shape, cell_at, columns_in
from tunegate.data.columns.profiles import NUMBER, Sample, split_of, text_at
from tunegate.data.shapes.content import Remark
from tunegate.data.shapes.dialects import COLUMNS, ENDINGS, MARKS, MEDIA_PLACEHOLDER, is_about_the_row, squashed
from tunegate.data.shapes.options import OPTION_PART
from tunegate.data.shapes.values import as_flag, as_text, verdict_of
from tunegate.records import Record, strings
from tunegate.wording import quoted

MARK, BAD_MARK = "mark", "bad mark"
"""The parts of a row that say whether its answer is good, or whether it is bad, for a method that learns from both."""
_ROOT = re.compile(r"[.[]")
_SHORTEST_PASSAGE = 30


class Marks:
    """The unread columns of rows that have one shape, sorted by what they may mean."""

    def __init__(
        self,
        unread: Sequence[str],
        shape: Shape,
        sample: Sample,
        ignore: Collection[str],
        *,
        is_configured: bool,
        is_training: bool,
    ) -> None:
        """With `is_configured` (`data.columns` is set), an unread part of the prompt is a remark and not an error."""
        self._is_configured = is_configured
        self._named = dict(MARKS.among(tuple(unread)))
        is_pair = "chosen" in shape
        if is_pair:  # a loss mask then keeps or drops the row
            self._named["is_good"] = self._of("is_good", "flags")
        # A pair says by itself which answer is bad. With `data.columns`, a thumb may as well rate a product.
        thumbs = [] if is_pair or is_configured else self._of("rating")
        self._named["rating"] = [name for name in thumbs if not any(map(NUMBER.fullmatch, sample.column(name).values))]
        # A label is a class if it has more than two values, or if the answers are those two values by other names.
        answer = sample.column(shape["completion"]) if "completion" in shape else None
        labels = [each for each in map(sample.column, self._of("label")) if len(set(map(_spelt, each.values))) <= 2]
        self._named["label"] = [each.place for each in labels if not (answer and each.is_twin_of(answer))]
        if shape.keys() & {MARK, BAD_MARK}:
            self._named |= {"is_good": [], "is_bad": [], "label": [], "rating": []}
        self._is_like_kto = shape.get("completion", "completion") == "completion" and not is_pair

        leaves = {place: name.rpartition(".")[2] for place, name in sample.places.items()}
        free = (place for place in leaves if set(columns_in(place, sample.names)) <= set(unread))
        splits = [place for place in free if MARKS(leaves[place]) == "split" or sample.column(place).is_split]
        self._splits = {place: MARKS(leaves[place]) for place in splits} if is_training else {}
        self._endings = _endings(leaves, unread, shape, ignore)
        verdicts = map(sample.column, self._of("is_good", "is_bad", "label", "rating"))
        self.honoured = {*splits, *(each.place for each in verdicts if None not in map(verdict_of, each.values))}
        """The places whose values need no further question."""

        parts = {
            name: part
            for part, names in by_name({name: sample.first[name] for name in unread}).items()
            for name in names
        }
        self._parts = {name: f"its {part}" for name, part in parts.items() if part in BESIDE_A_PROMPT}
        self._parts |= {name: "an option" for name, part in parts.items() if part.startswith(OPTION_PART)}
        self._parts |= dict.fromkeys(self._of("calls"), "a tool call")
        passages = [
            name for name in unread if parts.get(name) in (None, "text") and _is_passage(name, shape, sample.rows)
        ]
        self._parts |= dict.fromkeys(passages, "a passage")
        self._guessed = {name for name in passages if not COLUMNS(name)}

    def __bool__(self) -> bool:
        return bool(self._parts or self._splits or self._endings or any(self._named.values()))

    def require_usable(self, cells: Cells) -> None:
        """Leave out a row that is marked as test data, as a bad answer, or as one that was cut off."""
        for place, meaning in self._splits.items():
            text = text_at(place, cells)
            if split_of(text) == "test" or (meaning, as_flag(text)) in (("is_test", True), ("is_train", False)):
                raise RowError(MARKED_TEST, f"{_says(place, cells)}. {_how_to_ignore(place)}")
        for place in self._endings:
            if ENDINGS(text_at(place, cells)) == "cut":
                raise RowError(CUT_OFF, _says(place, cells))
        bad = [name for name in self._of("is_good") if verdict_of(cells[name]) is False]
        bad += [name for name in self._of("is_bad") if verdict_of(cells[name])]
        bad += [name for name in self._of("rating") if verdict_of(cells[name]) is False]
        for name in (name for name in self._of("label") if verdict_of(cells[name]) is False):
            if not (self._is_like_kto and _spelt(cells[name]) == "false"):
                raise unsure(
                    f"{_says(name, cells)}, which may mark the answer as bad.\n"
                    f"To leave out such rows, set data.where, or name it as label in data.columns. "
                    f"{_how_to_ignore(name)}."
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

    def _of(self, *meanings: str) -> list[str]:
        return [name for meaning in meanings for name in self._named.get(meaning, ())]


def _endings(leaves: dict[str, str], unread: Sequence[str], shape: Shape, ignore: Collection[str]) -> list[str]:
    """The places that say why the answer ended: a column, or a key in the answer's own column or the row's metadata."""
    holders = [_ROOT.split(shape[part])[0] for part in ("completion", "chosen", "messages") if part in shape]
    own = [
        place
        for place, key in leaves.items()
        if place in unread or _ROOT.split(place)[0] in holders or is_about_the_row(_ROOT.split(place)[0])
        if not (place in ignore or key in ignore or place in shape.values())
    ]
    # OpenAI's Responses API has it in an object that is null for a whole answer.
    details = {f"{found[0]}.reason" for place in own if (found := re.match(r"(.*\.)?incomplete_details", place))}
    return [*(place for place in own if ENDINGS(leaves[place]) == "why"), *details]


def _spelt(cell: Any) -> str:
    return str(cell).strip().lower()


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
