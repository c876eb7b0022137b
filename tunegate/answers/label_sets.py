"""Answers that are any number of labels from a closed set, none included. They are written as a sorted JSON list."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, filterfalse
from typing import Any, Literal, Self

from pydantic import Field

from tunegate.answers.base import Answers, Breakdown, Correction, Input
from tunegate.answers.labels import scores_by_label, usual_spellings
from tunegate.answers.renaming import LONGEST_LABEL, Renaming
from tunegate.answers.spelling import as_set, as_text, label_key, listed_labels
from tunegate.errors import InputError
from tunegate.records import Record, answer_of, key, normalise, prompt_of
from tunegate.store.tables import Texts
from tunegate.wording import counted, first_few, quoted

_DELIMITERS = ("\n", "|", ";", "\t", ",")
"""A label may have one of these in it only if the data is delimited by an earlier one."""
_QUOTED = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\"""")
_BRACKETED = re.compile(r"\[(.*)\]|\{([^:]*)\}|\((\s*'.*|\s*)\)", re.DOTALL)
_FEWEST_PROMPTS, _LISTED = 2, 10


class LabelSets(Answers):
    kind: Literal["label_sets"] = "label_sets"
    answers: list[str] = Field(default_factory=list)
    """The labels that a version was trained on."""

    file = "label_sets.json"
    is_structured = are_sets = must_beat_commonest = True
    gate_metric = "micro_f1"
    own_metrics = ("micro_f1", "macro_f1")
    reported_metrics = (*own_metrics, "accuracy")

    @classmethod
    def fits(cls, sample: Sequence[Record]) -> bool:
        """Never, since a list that a model writes may have an order. A classifier's lists are `are_listed`."""
        return False

    @staticmethod
    def are_listed(sample: Sequence[Record]) -> bool:
        """Whether most answers are lists, as JSON, Python, numpy or PostgreSQL print them."""
        return 2 * sum(bool(_BRACKETED.fullmatch(answer_of(record).strip())) for record in sample) > len(sample)

    @staticmethod
    def delimited_example(sample: Sequence[Record]) -> str | None:
        """An answer that joins several others with a delimiter, if there is one."""
        answers = sorted({answer_of(record).strip() for record in sample})
        alone = set(map(label_key, answers))
        return next((each for each in answers if _known_parts(each, alone)), None)

    def normalise(self, answer: str) -> str:
        return answer.strip() if (labels := listed_labels(answer)) is None else as_set(labels)

    def members(self, answer: str) -> Sequence[str]:
        """What is no list counts as one wrong label."""
        return [answer.strip()] if (labels := listed_labels(answer)) is None else sorted(set(labels))

    def respellings(self, answers: Iterable[str], served: Collection[str], *, is_declared: bool) -> dict[str, str]:
        counts = Counter(filter(None, answers))
        parsed = _parsed(counts, served)
        members = Counter[str]()
        for answer, labels in parsed.items():
            members.update(dict.fromkeys(labels, counts[answer]))
        usual = usual_spellings(members, served)
        found = {answer: as_set(usual[label] for label in labels) for answer, labels in parsed.items()}
        return {answer: spelling for answer, spelling in found.items() if answer != spelling}

    def validator(self, sample: Sequence[Record], *, is_declared: bool) -> Callable[[str, bool], str | None]:
        def fault(answer: str, is_correction: bool) -> str | None:
            labels = listed_labels(answer) if answer else []
            if labels is None or any(len(label) > LONGEST_LABEL for label in labels):
                return f"this is no set of labels, each of at most {LONGEST_LABEL} characters"
            return None

        return fault

    def classes(self, records: Iterable[Record]) -> set[str]:
        prompts = dict[str, set[int]]()
        for record in records:
            for label in listed_labels(answer_of(record)) or ():
                if len(prompts.setdefault(label, set())) < _FEWEST_PROMPTS:
                    prompts[label].add(key(normalise(prompt_of(record))))
        return {label for label, own in prompts.items() if len(own) >= _FEWEST_PROMPTS}

    def warnings(self, rows: Callable[[], Iterator[tuple[str, str]]], classes: Collection[str]) -> Iterator[str]:
        if places := [where for where, answer in rows() if answer == as_set([])]:
            yield (
                f"The answer of {counted(len(places), 'row')} is the empty set, and is learnt as that: "
                f"{first_few(places, _LISTED)}. Leave out rows that have not been labelled yet, as with data.where."
            )
        if places := [where for where, answer in rows() if answer and set(self.members(answer)) - set(classes)]:
            yield (
                f"{counted(len(places), 'row')} have a label that no other row has, which a classifier never gives: "
                f"{first_few(places, _LISTED)}."
            )

    def learnt(self, usable: Iterable[Record], trained: Iterable[Record]) -> Self:
        written = chain.from_iterable(listed_labels(answer_of(record)) or () for record in trained)
        return self.model_copy(update={"answers": sorted(self.classes(usable).intersection(written))})

    def without(self, is_erased: Callable[[str], bool]) -> Self:
        return self.model_copy(update={"answers": list(filterfalse(is_erased, self.answers))})

    @property
    def labels(self) -> list[str]:
        return self.answers

    def columns(self) -> dict[str, int]:
        return {label: at for at, label in enumerate(self.answers)}

    def renamed(self, rename: Renaming) -> Self:
        return self.model_copy(update={"answers": sorted(set(map(rename, self.answers)))})

    def own_spellings(self, expected: str, rename: Renaming) -> list[str]:
        own = {label_key(rename(label)): label for label in self.answers}
        spelt = as_set(own.get(label_key(label), label) for label in self.members(expected))
        return [spelt] if spelt != expected else []

    def as_judged(self, written: str, expected: str, rename: Renaming) -> str:
        if (labels := listed_labels(written)) is None:
            return written
        wanted = {label_key(label): label for label in self.members(expected)}
        return as_set(wanted.get(label_key(label), label) for label in map(rename, labels))

    def correction(self, given: Any) -> Correction:
        text = as_text(given)
        typed = None if isinstance(given, dict) else _parsed([text], self.answers).get(text)
        if typed is None or any(len(label) > LONGEST_LABEL for label in typed):
            raise InputError('The answers are sets of labels. Give a list, as in ["a", "b"], or [] for none.')
        known = {label_key(label): label for label in self.answers}
        labels = [known.get(label_key(label), label) for label in typed]
        return Correction(as_set(labels), labels != typed, is_new_label=not set(labels) <= set(self.answers))

    def inputs(self, answer: str) -> list[Input]:
        given = list(self.members(answer))
        return [
            Input("answer", "Labels", given, "several", sorted({*self.answers, *given})),
            Input("answer", "A new label", ""),
        ]

    def entered(self, form: Mapping[str, Sequence[str]]) -> Any:
        return [label.strip() for label in form.get("answer", ()) if label.strip()]

    def breakdowns(self, expected: Texts, answers: Mapping[str, Texts]) -> list[Breakdown]:
        given = next(iter(answers.values()))
        return [scores_by_label(list(map(self.members, expected)), list(map(self.members, given)))]


def _parsed(answers: Collection[str], known: Collection[str]) -> dict[str, list[str]]:
    """The labels of each answer that is a list or a delimited cell.

    Cells are split at the first of the delimiters that any of them has. A piece that has a later one is split further
    only into labels that also stand alone. So two files may have different delimiters, and "Returns, refunds" stays one
    label in a file that has semicolons.
    """
    found = dict[str, list[str]]()
    cells = {}
    for answer in answers:
        bracketed = _BRACKETED.fullmatch(text := answer.strip())
        inner = "".join(bracketed.groups("")) if bracketed else text
        if (labels := listed_labels(text)) is not None:
            _require_names(text, labels)
            found[answer] = labels
        elif bracketed and not _QUOTED.sub("", inner).strip(", \n"):
            found[answer] = [re.sub(r"\\(.)", r"\1", "".join(each)) for each in _QUOTED.findall(inner)]
        elif not (inner.startswith(("{", "[")) or (text.startswith(("{", "[")) and not bracketed)):
            cells[answer] = inner
    whole = set(map(label_key, chain(known, *found.values())))
    unknown = [cell for cell in cells.values() if label_key(cell) not in whole]
    delimiter = next((each for each in _DELIMITERS if any(each in cell for cell in unknown)), "\n")
    pieces = {answer: [cell] if label_key(cell) in whole else cell.split(delimiter) for answer, cell in cells.items()}
    alone = whole | {label_key(piece) for own in pieces.values() for piece in own}
    for answer, own in pieces.items():
        parts = ([piece] if label_key(piece) in whole else _known_parts(piece, alone) or [piece] for piece in own)
        found[answer] = [part.strip().strip('"') for part in chain.from_iterable(parts)]
    return {answer: list(filter(None, map(str.strip, labels))) for answer, labels in found.items()}


def _known_parts(text: str, known: Collection[str]) -> list[str]:
    """The parts of a delimited text, if it has several and all of them are known."""
    splits = ([part for part in text.split(delimiter) if part.strip()] for delimiter in _DELIMITERS)
    return next((parts for parts in splits if len(parts) > 1 and all(label_key(p) in known for p in parts)), [])


def _require_names(answer: str, labels: list[str]) -> None:
    if len(labels) > 2 and set(labels) <= {"0", "1"}:
        raise InputError(
            f"The answer {quoted(answer, 60)} is a vector of flags, which does not name its labels.\n"
            "Export the labels' names as a list, or one column for each label."
        )
