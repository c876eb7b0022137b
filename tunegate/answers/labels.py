"""Answers that are one label from a closed set. The model chooses among them, with a calibrated confidence."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, filterfalse
from typing import Any, Literal, Self

from pydantic import Field

from tunegate.answers.base import Answers, Breakdown, Correction, Input
from tunegate.answers.renaming import LONGEST_LABEL, Renaming
from tunegate.answers.screening import AnsweredRows, TextRows, diagnose_labels
from tunegate.answers.spelling import canonical, is_broken_json, json_object, label_key
from tunegate.errors import InputError
from tunegate.records import Record, answer_of, has_one_right_answer, key, normalise, prompt_of, words
from tunegate.store.tables import Texts
from tunegate.wording import counted, excerpt, first_few, quoted

_LABELLED_SHARE, _OTHER_SHARE = 0.8, 0.02
_MOST_WORDS = 3  # in an answer that is no sentence
_FEWEST_PROMPTS, _FEWEST_PROMPTS_OF_A_SENTENCE = 2, 3
_LISTED = 10
_BETWEEN_MEMBERS = re.compile(r"[#|;,+&]")


class Labels(Answers):
    kind: Literal["labels"] = "labels"
    answers: list[str] = Field(default_factory=list)
    """The labels that a version was trained on, as they are written."""

    file = "labels.json"
    is_structured = has_classes = must_beat_commonest = True
    reported_metrics = screening_metrics = ("accuracy",)
    own_metrics = ("macro_f1",)
    loss_cap = 3.0  # the model then gives the label a chance of 5%, and is wrong

    @classmethod
    def fits(cls, sample: Sequence[Record]) -> bool:
        """Most rows have a label, and hardly any has an answer that shows the set to be open.

        The other rows may have a rare label or a stray reply. But a long answer, a tool call, a JSON object of its own
        or a span of the prompt is something that a closed set could never give.
        """
        labels = set(map(label_key, repeated_labels(sample)))
        others = [record for record in sample if label_key(label_of(record)) not in labels]
        is_open = sum(map(_shows_an_open_set, others)) > _OTHER_SHARE * len(sample)
        return len(sample) - len(others) >= _LABELLED_SHARE * len(sample) and not is_open

    def respellings(self, answers: Iterable[str], served: Collection[str], *, is_declared: bool) -> dict[str, str]:
        counts = Counter(answer for answer in answers if 0 < len(answer) <= LONGEST_LABEL)
        found = usual_spellings(counts, served)
        if not is_declared:
            _require_one_order(dict.fromkeys(found.values()))
        return {answer: spelling for answer, spelling in found.items() if answer != spelling}

    def validator(self, sample: Sequence[Record], *, is_declared: bool) -> Callable[[str, bool], str | None] | None:
        if is_declared and not repeated_labels(sample):
            raise InputError(
                f"data.answers: no answer is a label, which is at most {LONGEST_LABEL} characters long and is given "
                "to several prompts.\nCheck data.columns, or set data.answers: text."
            )
        return lambda answer, is_correction: (
            "this opens like JSON, and is not valid" if is_broken_json(answer) else None
        )

    def stratum(self, record: Record) -> str:
        return label_of(record)

    def classes(self, records: Iterable[Record]) -> set[str]:
        return repeated_labels(records)

    def warnings(self, rows: Callable[[], Iterator[tuple[str, str]]], classes: Collection[str]) -> Iterator[str]:
        if places := [where for where, answer in rows() if answer and canonical(answer) not in classes]:
            yield (
                f"The answers of {counted(len(places), 'row')} are no labels, since hardly any other row has them: "
                f"{first_few(places, _LISTED)}. The version never gives such an answer, unless data.answers is text."
            )

    def diagnose(self, old: TextRows, held_out: AnsweredRows, new: AnsweredRows) -> str | None:
        return diagnose_labels(old, held_out, new)

    def learnt(self, usable: Iterable[Record], trained: Iterable[Record]) -> Self:
        """Held-out rows count towards a label's repeats, but a label that only they have was not learnt."""
        labels = repeated_labels(usable)
        written = {answer_of(record).strip() for record in trained if label_of(record) in labels}
        return self.model_copy(update={"answers": sorted(written)})

    def without(self, is_erased: Callable[[str], bool]) -> Self:
        return self.model_copy(update={"answers": list(filterfalse(is_erased, self.answers))})

    @property
    def choices(self) -> list[str]:
        return self.answers

    def renamed(self, rename: Renaming) -> Self:
        return self.model_copy(update={"answers": sorted(set(map(rename, self.answers)))})

    def own_spellings(self, expected: str, rename: Renaming) -> list[str]:
        alike = _by_served_key(tuple(self.answers), rename).get(label_key(expected), ())
        return [label for label in alike if label != expected.strip()]

    def as_judged(self, written: str, expected: str, rename: Renaming) -> str:
        served = rename(written)
        return expected if label_key(served) == label_key(expected) else served

    def correction(self, given: Any) -> Correction:
        text = super().correction(given).text
        if text in self.answers:
            return Correction(text)
        typed = label_key(text)
        alike = [label for label in self.answers if label_key(label) == typed]
        if len(alike) == 1:
            return Correction(alike[0], is_respelled=True)
        if isinstance(given, dict) and not any(map(json_object, self.answers)):
            raise InputError("The answers are labels, and this is an object. Give the label as text.")
        return Correction(text, is_new_label=True)

    def inputs(self, answer: str) -> list[Input]:
        return [Input("answer", "Another label", "", options=self.answers)]

    def breakdowns(self, expected: Texts, answers: Mapping[str, Texts]) -> list[Breakdown]:
        given = next(iter(answers.values()))
        return [_confusions(expected, given), scores_by_label(expected[:, None].tolist(), given[:, None].tolist())]


def usual_spellings(counts: Mapping[str, int], served: Collection[str]) -> dict[str, str]:
    """The commonest spelling wins, unless the rows still have the champion's, on which applications rely."""
    ranked = sorted(counts, key=lambda label: (label.strip() not in served, -counts[label], len(label), label))
    usual = dict[str, str]()
    return {label: usual.setdefault(label_key(label), label) for label in ranked}


def label_of(record: Record) -> str:
    """The record's normalised answer if that could be a label: short, without reasoning, and its only one."""
    if "messages" not in record or not has_one_right_answer(record):
        return ""
    *before, last = record["messages"]
    is_alone = not any(message["role"] == "assistant" and "weight" not in message for message in before)
    is_short = len(last["content"]) <= LONGEST_LABEL and "reasoning_content" not in last
    return canonical(last["content"]) if is_alone and is_short else ""


def repeated_labels(records: Iterable[Record]) -> set[str]:
    """The answers that several different prompts have. Any other may be a reply to one person, and is never a label.

    A sentence takes more prompts than a word does, since one person may write twice.
    """
    prompts: dict[str, set[int]] = defaultdict(set)
    for record in records:
        if (label := label_of(record)) and len(prompts[label]) < _FEWEST_PROMPTS_OF_A_SENTENCE:
            prompts[label].add(key(normalise(prompt_of(record))))

    def fewest_prompts(label: str) -> int:
        return _FEWEST_PROMPTS_OF_A_SENTENCE if len(words(label)) > _MOST_WORDS else _FEWEST_PROMPTS

    return {label for label, own in prompts.items() if len(own) >= fewest_prompts(label)}


@lru_cache(maxsize=8)
def _by_served_key(labels: tuple[str, ...], rename: Renaming) -> dict[str, list[str]]:
    found = defaultdict[str, list[str]](list)
    for label in labels:
        found[label_key(rename(label))].append(label)
    return found


def _require_one_order(labels: Iterable[str]) -> None:
    """Refuse labels that list the same members in another order. Only the data's owner knows if the order counts."""
    first = dict[tuple[str, ...], str]()
    reordered = dict[str, str]()
    for label in labels:
        members = _BETWEEN_MEMBERS.split(label_key(label).strip("[]"))
        if all(members) and json_object(label) is None and not all(map(str.isdecimal, members)):
            usual = first.setdefault((*sorted(members), *_BETWEEN_MEMBERS.findall(label)), label)
            reordered |= {label: usual} if usual != label else {}
    if reordered:
        pairs = first_few([f"{quoted(label)} and {quoted(usual)}" for label, usual in reordered.items()], _LISTED)
        raise InputError(
            f"Some labels have the same parts in two orders, and would be trained as two labels: {pairs}.\n"
            "If they are sets, sort them in the export, or map one order to the other in data.rename.\n"
            "If the order has a meaning, set data.answers: labels."
        )


def _shows_an_open_set(record: Record) -> bool:
    label = label_of(record)
    return not label or label.startswith(("{", "[")) or label.casefold() in prompt_of(record).casefold()


def _confusions(expected: Texts, given: Texts) -> Breakdown:
    counts = Counter(pair for pair in zip(expected, given, strict=True) if pair[0] != pair[1])
    commonest = sorted(counts, key=lambda pair: (-counts[pair], pair))[:_LISTED]
    rows = [[wanted, excerpt(answer) or "(nothing)", str(counts[wanted, answer])] for wanted, answer in commonest]
    return Breakdown("Commonest confusions", ["Expected", "Answered", "Rows"], rows, text_columns=2)


def scores_by_label(expected: Sequence[Sequence[str]], given: Sequence[Sequence[str]]) -> Breakdown:
    """From each row's labels as they should be, and as they were answered."""
    sizes, answered = Counter(chain.from_iterable(expected)), Counter(chain.from_iterable(given))
    right = Counter(label for wanted, own in zip(expected, given, strict=True) for label in own if label in wanted)
    f1 = {label: 2 * right[label] / (size + answered[label]) for label, size in sizes.items()}
    rows = [
        [
            label,
            str(sizes[label]),
            f"{right[label] / answered[label]:.0%}" if answered[label] else "never answered",
            f"{right[label] / sizes[label]:.0%}",
            f"{f1[label]:.0%}",
        ]
        for label in sorted(sizes, key=lambda label: (f1[label], label))
    ]
    return Breakdown(
        "Precision and recall by label, weakest first", ["Label", "Rows", "Precision", "Recall", "F1"], rows
    )
