"""Warnings about data that can be trained on, and that its owner would want to mend."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from pydantic import BaseModel

from tunegate.data.accounting import MIN_ROWS, place
from tunegate.data.answers import answer_of, are_closed, as_label, json_object, without_case_and_spaces
from tunegate.data.ingest import Records
from tunegate.data.records import records_of
from tunegate.data.split import Splits
from tunegate.store import tables
from tunegate.wording import counted, first_few, quoted

_LISTED = 10
_LISTED_ROWS = 20
_FEW_HELD_OUT, _FEW_OF_A_LABEL = 20, 2
_MOST_LABELS, _LONGEST_LABEL = 1000, 80


class LabelCount(BaseModel):
    label: str
    rows: int
    held_out: int


def data_warnings(splits: Splits, labels: list[LabelCount]) -> list[str]:
    records = splits.records
    strays = dict(_stray_spellings(records))
    found = [
        *list(strays.values())[:_LISTED],
        *_invalid_json(records),
        *_one_off_answers(records, labels),
        *_model_labelled(splits),
    ]
    if rare := [each for each in reversed(labels) if each.held_out < _FEW_OF_A_LABEL and each.label not in strays]:
        names = ", ".join(f"{quoted(each.label, 60)} ({counted(each.rows, 'row')})" for each in rare[:_LISTED])
        found.append(
            f"Too rare to judge, with fewer than {_FEW_OF_A_LABEL} held-out rows: {names}"
            + f" and {len(rare) - _LISTED:,} more" * (len(rare) > _LISTED)
            + ". The gate cannot tell how well such a label is learnt. Add rows of it."
        )
    if (held := splits.validation_rows) < _FEW_HELD_OUT:
        remedy = "raise split.validation early: a row that a champion has trained on is never held out"
        found.append(
            f"With {counted(held, 'held-out row')}, the gate can prove only a large improvement. "
            + (f"Add rows, or {remedy}." if records.given is None else "Add rows to data.validation_source.")
        )
    return found


def _model_labelled(splits: Splits) -> Iterator[str]:
    if splits.records.model_labelled:
        trained, held = splits.model_labelled()
        yield (
            f"Model-labelled by data.teacher: {trained:,} of the training rows, and {held:,} of the held-out ones. "
            + (
                f"The gate measures agreement with the teacher, until people have answered {MIN_ROWS} untrained rows."
                if held
                else "The gate uses people's answers alone."
            )
        )


def _answers(records: Records) -> Iterator[tuple[str, str]]:
    """Each row's place and last answer."""
    table = tables.read(records.table)
    for row, record in zip(tables.rows(table.select(["source", "line"])), records_of(table), strict=True):
        yield place(row["source"], row["line"]), answer_of(record)


def _one_off_answers(records: Records, labels: list[LabelCount]) -> Iterator[str]:
    known = {each.label for each in labels}
    answers = _answers(records) if labels and not records.has_json else ()
    if places := [where for where, answer in answers if answer and as_label(answer) not in known]:
        rows = records.account.rows.kept
        outcome = (
            "The endpoint never gives such an answer."
            if are_closed(rows - len(places), rows)
            else "That is too many to leave out, so the version will answer in free text, without a confidence."
        )
        yield (
            f"The answers of {counted(len(places), 'row')} are no labels, since hardly any other row has them: "
            f"{first_few(places, _LISTED)}. {outcome}"
        )


def _invalid_json(records: Records) -> Iterator[str]:
    answers = _answers(records) if records.has_json else ()
    if invalid := [(where, answer) for where, answer in answers if answer and json_object(answer) is None]:
        places = first_few([where for where, _ in invalid], _LISTED_ROWS)
        yield (
            f"Most answers are JSON objects, but not those of {counted(len(invalid), 'row')}, "
            f"which would be learnt as written: {places}. The first is: {quoted(invalid[0][1], 200)}"
        )


def _stray_spellings(records: Records) -> Iterator[tuple[str, str]]:
    """Each label that differs from a more common one only in case or spacing, and the warning about it."""
    counts, first_at = Counter[str](), dict[str, str]()
    for where, answer in _answers(records):
        if len(counts) > _MOST_LABELS or not (answer or counts):  # free text, or rows that have no answers
            return
        counts[answer] += 1
        first_at.setdefault(answer, where)
    alike: dict[str, list[str]] = defaultdict(list)
    for answer, _ in counts.most_common():
        if len(answer) <= _LONGEST_LABEL:
            alike[without_case_and_spaces(answer)].append(answer)
    for usual, *others in alike.values():
        for other in others:
            yield (
                other,
                f"The answer {quoted(other)} ({counted(counts[other], 'row')}, first at {first_at[other]}) is trained "
                f"apart from {quoted(usual)} ({counted(counts[usual], 'row')}). "
                "If they mean the same, spell them alike.",
            )
