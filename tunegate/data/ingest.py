"""Reads every source into one table of distinct records.

The rows of `data.validation_source`, the training sources, the fallback's answers and the endpoint's feedback are
converted and concatenated in that order. Their answers get the names in `data.rename`, and each label one spelling.
Boolean masks over that table then drop, in turn: training rows that share a group or an id with the validation source,
exact duplicates, answers of the wrong kind, rows that a correction contradicts, and rows beyond `data.max_examples`.
The teacher, if there is one, then handles the rows that have no answer.

Every dropped row is counted with its reason, and the data is refused if too many are faulty or too few are left. The
fingerprint is a digest of each kept row's id, group and origin, sorted by id, so row order has no effect on it.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from tunegate.answers import AnyAnswers, resolve_answers, resolve_labels
from tunegate.answers.base import Answers
from tunegate.answers.schemas import read_schema
from tunegate.config.data import TRAFFIC, Columns, Data, Source
from tunegate.config.schema import Pipeline
from tunegate.data import accounting
from tunegate.data.accounting import DROPS, Account, RowError, malformed
from tunegate.data.columns.layouts import NO_PRECEDENT, ColumnLayout, Precedent
from tunegate.data.contradictions import contradicted
from tunegate.data.exclusion import Exclusion, require_narrow
from tunegate.data.kinds import kind_of
from tunegate.data.kinds.conversations import CHATS, PAIRS
from tunegate.data.reading import SheetSummary, SourceReader
from tunegate.data.relabelling import Relabeller
from tunegate.data.sheet_plan import ColumnError, Reading
from tunegate.data.sources.traffic import LoggedTraffic, TrafficSummary
from tunegate.data.teacher import Taught, Unanswered, teach, without_answer
from tunegate.records import RECORDS, Record, answer_of, has_one_right_answer, is_unanswered, records_of, sample_of
from tunegate.store import tables
from tunegate.store.attachments import collecting
from tunegate.store.files import digest_bytes, scratch
from tunegate.store.home import Home

INSPECTED_ROWS = 5000
_ALSO_FOR_SCORING = set("encoding ignore where rename redact max_dropped vocab_size token_type answers".split())
_NO_TRAFFIC = "The traffic is what endpoint.fallback has answered, less the random sample. Send more requests first."
_IDS = tables.schema(id=pa.int64())


class Records(BaseModel):
    table: Path
    attachments: list[Path]
    """Tables with all that the records refer to."""
    fingerprint: str
    """A digest of the records and their groups. Row order, file format and file names have no part in it."""
    account: Account
    corrections: Path | None = None
    """A table of the ids of the records that come from feedback."""
    model_labelled: Path | None = None
    """A table of the ids of the records whose answer is the teacher's or the fallback's."""
    passed_on: Path | None = None
    """The same for the fallback's alone."""
    traffic: TrafficSummary | None = None
    teacher_requests: int = 0
    """How many requests a run would still make of the teacher."""
    excluded: str | None = None
    """The digest of the list in `data.exclude`."""
    given: int | None
    """How many records, at the start of the table, come from `data.validation_source`."""
    grouped_by_prompt: bool
    are_pairs: bool
    are_marked: bool = False
    unit: str
    slice_by: list[str]
    """The columns that checks slice by. The table has each row's values in them under "labels"."""
    answers: AnyAnswers
    sheets: list[SheetSummary]
    layouts: list[ColumnLayout] = []
    notes: list[str]

    def given_held_out(self) -> tables.Mask | None:
        return None if self.given is None else np.arange(self.account.rows.kept) < self.given

    def correction_ids(self) -> tables.Keys:
        """The ids of the records that come from users' corrections.

        Corrections are mostly the champion's mistakes, so any other model looks better on them.

        They are always trained on, and are never evidence at the gate.
        """
        return _read_ids(self.corrections)

    def hard_case_ids(self) -> tables.Keys:
        """The ids of the corrections and of the fallback's answers, with which the champion is expected to disagree."""
        return np.union1d(self.correction_ids(), _read_ids(self.passed_on))

    def model_labelled_ids(self) -> tables.Keys:
        return _read_ids(self.model_labelled)


def ingest(
    pipeline: Pipeline,
    exclusion: Exclusion | None = None,
    unanswered: Unanswered = "drop",
    precedent: Precedent = NO_PRECEDENT,
) -> Records:
    """`precedent` is the champion's."""
    home = Home.of(pipeline)
    exclusion = exclusion or Exclusion.of(pipeline)
    slice_by = pipeline.gate.slice_by()
    kind = kind_of(pipeline)
    data = kind.arrange(pipeline.data, pipeline.root)
    reading = Reading(data, kind, pipeline.split.group_by, slice_by, exclusion, precedent=precedent)
    return _collect(SourceReader(pipeline), reading, home.dropped, accounting.MIN_ROWS, unanswered)


def ingest_check_data(
    pipeline: Pipeline,
    sources: list[Source],
    columns: Columns | None,
    slice_by: list[str],
    precedent: Precedent = NO_PRECEDENT,
) -> Records:
    """Read rows that are only scored. The pipeline's columns and groups apply if these rows have them.

    The rows are read as preference pairs if the pipeline trains on pairs and they have both answers.
    """
    home, own = Home.of(pipeline), pipeline.data
    likely = [columns] if columns else [own.columns, None]
    attempts = dict.fromkeys(product(likely, [pipeline.split.group_by, None]))
    kinds = [kind_of(pipeline), CHATS] if pipeline.traits.pairs else [kind_of(pipeline)]
    shared = own.model_dump(include=_ALSO_FOR_SCORING)
    for kind, (tried, group_by) in product(kinds, attempts):
        data = Data(source=sources, columns=tried, **shared)
        try:
            reading = Reading(data, kind, group_by, slice_by, Exclusion.of(pipeline), precedent=precedent).for_scoring()
            return _collect(SourceReader(pipeline), reading, home.dropped.with_suffix(".scored.jsonl"), 1, "drop")
        except ColumnError as error:
            problem = error
    raise ColumnError(f"{problem}\nA check names the columns of its own data in its key `columns`.")


def _collect(reader: SourceReader, reading: Reading, listing: Path, least: int, unanswered: Unanswered) -> Records:
    pipeline, data, folder = reader.pipeline, reading.data, reader.home.tables
    with (
        scratch(folder) as validation,
        scratch(folder) as training,
        scratch(folder) as feedback,
        scratch(folder) as passed_on,
    ):
        with collecting(reader.home.attachments) as attachments:

            def read(sources: Iterable[Source], how: Reading) -> Iterator[pa.RecordBatch]:
                return (each for source in sources for each in reader.records(source, how, attachments))

            usual = read(data.source, reading)
            tables.write(validation, RECORDS, read(data.validation_source or [], reading.for_scoring()))
            tables.write(training, RECORDS, chain(usual, reader.scored_answers(reading, attachments)))
            traffic = _traffic(pipeline, reading, tables.read(training, validation))
            calls = traffic.job if traffic else []
            tables.write(feedback, RECORDS, reader.corrected_answers(reading, attachments, calls))
            answers_of_the_fallback: Iterable[pa.RecordBatch] = ()
            if traffic and TRAFFIC in data.source:
                sheet = traffic.sheet(records_of(tables.read(training, validation, feedback)))
                answers_of_the_fallback = reader.passed_on(sheet, reading, attachments)
            tables.write(passed_on, RECORDS, answers_of_the_fallback)
        reader.require_settled(reading)
        found = tables.read(*(parts := (validation, training, passed_on, feedback)))
        erased = Counter(drop["detail"] for drop in reader.drops if drop["reason"] == accounting.ERASED)
        require_narrow(erased, len(found) + erased.total(), "rows")
        part_of = np.repeat(np.arange(len(parts)), [len(tables.read(part)) for part in parts])
        given, _, from_traffic, from_feedback = (part_of == at for at in range(len(parts)))

        relabeller = Relabeller(data, reading.precedent.labels, folder)
        found = relabeller.renamed(found)
        ids, groups, corrected, overlap, duplicate = _sorted_out(found, given, from_feedback)
        keep = ~overlap & ~duplicate
        sample = _answered(pipeline, found, sample_of(ids, keep & ~corrected, INSPECTED_ROWS))
        answers = _resolved(pipeline, reading, sample)
        if (respelled := relabeller.respelled(found, keep, answers)) is not found:
            found = respelled
            ids, groups, corrected, overlap, duplicate = _sorted_out(found, given, from_feedback)
            keep = ~overlap & ~duplicate
        invalid = _invalid_answers(reading, answers, sample, found, keep, corrected)
        keep[list(invalid)] = False
        is_correction = from_feedback & np.isin(ids, ids[keep])
        may_conflict = np.isin(groups, groups[is_correction]) if reading.group_by is None else keep
        overruled = contradicted(found, keep & ~given & may_conflict, is_correction, data.system_prompt, answers)
        keep &= ~overruled
        sampled = keep & ~given & ~corrected
        awaiting = (sampled & from_traffic) | (without_answer(found, sampled) if data.teacher else False)
        not_sampled = sampled & ~_sample(ids, sampled & ~awaiting, awaiting, data.max_examples or len(ids))
        keep &= ~not_sampled

        taught = Taught(found, np.zeros_like(keep), {}, 0)
        if data.teacher:
            taught = teach(pipeline, found, keep & ~given, reading.exclusion, unanswered)
            keep[list(taught.drops)] = False
            found = relabeller.renamed(taught.table)
            inspected = sample_of(tables.keys(found, "id"), keep, INSPECTED_ROWS)
            answers = _resolved(pipeline, reading, _answered(pipeline, found, inspected))
            found = relabeller.respelled(found, keep, answers)
            ids = tables.keys(found, "id")

        drops = chain(
            reader.drops,
            _drops(found, duplicate, accounting.DUPLICATE, "repeats another row"),
            _drops(found, overlap, accounting.HELD_OUT_OVERLAP, "its group is also in data.validation_source"),
            _drops(found, overruled, accounting.CORRECTED, "a correction gives this conversation another answer"),
            (_drop(found, at, error) for at, error in (invalid | taught.drops).items()),
        )
        account = Account.of(len(found) + len(reader.drops)).less(
            tables.store_rows(folder, DROPS, drops), int(not_sampled.sum())
        )
        hint = _NO_TRAFFIC if TRAFFIC in data.source else reading.kind.about_rows or reader.why_few()
        account.settle(data.max_dropped, listing, least, hint)
        model_labelled = taught.answered | (from_traffic & keep)
        origins = given + 2 * corrected + 4 * model_labelled  # three bit flags for each row
        meaning = np.stack([ids, groups, origins], axis=1)[keep][ids[keep].argsort()]
        return Records(
            table=tables.store(folder, RECORDS, tables.select(found, keep)),
            attachments=tables.parts(reader.home.attachments),
            fingerprint=digest_bytes(meaning.astype("<i8").tobytes()),
            account=account,
            corrections=_store_ids(folder, ids[corrected & keep]),
            model_labelled=_store_ids(folder, ids[model_labelled]),
            passed_on=_store_ids(folder, ids[from_traffic & keep]),
            traffic=traffic.summary() if traffic else None,
            teacher_requests=taught.requests,
            excluded=reading.exclusion.digest,
            given=int((given & keep).sum()) if data.validation_source else None,
            grouped_by_prompt=reading.group_by is None,
            are_pairs=reading.kind is PAIRS,
            are_marked=pipeline.traits.marks,
            unit=reading.kind.unit,
            slice_by=list(reading.slice_by),
            answers=answers,
            sheets=reader.sheets,
            layouts=reader.layouts,
            notes=reader.notes + relabeller.notes,
        )


def _traffic(pipeline: Pipeline, reading: Reading, files: pa.Table) -> LoggedTraffic | None:
    if not (reading.is_training and (pipeline.endpoint.fallback or TRAFFIC in reading.data.source)):
        return None
    return LoggedTraffic(pipeline, records_of(files), reading.precedent)


class _Sorted(NamedTuple):
    ids: tables.Keys
    groups: tables.Keys
    corrected: tables.Mask
    """The corrections, and the rows that equal one."""
    overlap: tables.Mask
    """The training rows that share a group or an id with `data.validation_source`."""
    duplicate: tables.Mask


def _sorted_out(found: pa.Table, given: tables.Mask, from_feedback: tables.Mask) -> _Sorted:
    ids, groups = tables.keys(found, "id"), tables.keys(found, "group")
    overlap = ~given & (np.isin(groups, groups[given]) | np.isin(ids, ids[given]))
    return _Sorted(ids, groups, ~given & np.isin(ids, ids[from_feedback]), overlap, ~overlap & _repeats(ids, groups))


def _sample(ids: tables.Keys, answered: tables.Mask, awaiting: tables.Mask, size: int) -> tables.Mask:
    """A mask of at most `size` rows. People's answers come first, and those that a model gives fill the rest."""
    chosen = sample_of(ids, answered, size)
    left = size - int(chosen.sum())
    return chosen | sample_of(ids, awaiting, left) if left > 0 else chosen


def _answered(pipeline: Pipeline, found: pa.Table, rows: tables.Mask) -> list[Record]:
    """The selected records that have a single expected answer, from which the kind of answer is inferred."""
    if pipeline.learns_without_answers:
        return []
    return [each for each in records_of(found, rows) if has_one_right_answer(each) and not is_unanswered(each)]


def _resolved(pipeline: Pipeline, reading: Reading, sample: list[Record]) -> AnyAnswers:
    if pipeline.traits.is_classifier:
        return resolve_labels(reading.data.answers, sample, is_training=reading.is_training)
    file = pipeline.data.schema
    answers = resolve_answers("json" if file else reading.data.answers, sample)
    if not reading.is_training:
        return answers
    return answers.for_training(sample, read_schema(pipeline.root / file.expanduser()) if file else None)


def _invalid_answers(
    reading: Reading, answers: Answers, sample: list[Record], found: pa.Table, rows: tables.Mask, corrected: tables.Mask
) -> dict[int, RowError]:
    """The rows whose answer is not of the data's kind, by their index."""
    is_declared = reading.data.answers != "auto" and reading.is_training and bool(sample)
    fault_of = answers.validator(sample, is_declared=is_declared)
    if fault_of is None:
        return {}
    given = zip(np.flatnonzero(rows).tolist(), map(answer_of, records_of(found, rows)), strict=True)
    return {at: malformed(fault) for at, answer in given if (fault := fault_of(answer, corrected[at]))}


def _store_ids(folder: Path, ids: tables.Keys) -> Path | None:
    return tables.store(folder, _IDS, [pa.record_batch([ids], schema=_IDS)]) if len(ids) else None


def _read_ids(table: Path | None) -> tables.Keys:
    return tables.keys(tables.read(table), "id") if table else np.empty(0, np.int64)


def _repeats(ids: tables.Keys, groups: tables.Keys) -> tables.Mask:
    """A mask of the duplicate rows. The copy in the lowest group is kept, whatever the order of the rows."""
    order = np.lexsort((groups, ids))
    repeats = np.zeros(len(ids), bool)
    repeats[order[1:]] = ids[order[1:]] == ids[order[:-1]]
    return repeats


def _drops(found: pa.Table, which: tables.Mask, reason: str, detail: str) -> Iterator[dict[str, Any]]:
    return (row | {"reason": reason, "detail": detail} for row in tables.rows(found.select(["source", "line"]), which))


def _drop(found: pa.Table, at: int, error: RowError) -> dict[str, Any]:
    where = {name: found[name][at].as_py() for name in ("source", "line")}
    return where | {"reason": error.reason, "detail": error.detail}
