"""Reads the sources into records, sheet by sheet. A large file that has not changed is not converted again."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
from pydantic import BaseModel, ValidationError

from tunegate.config.data import Data, FeedbackSource, Source, TrafficSource
from tunegate.config.schema import Pipeline
from tunegate.data.accounting import (
    CUT_OFF,
    FILTERED,
    HIDDEN,
    MARGIN,
    MARKED_BAD,
    MARKED_TEST,
    NOT_FAULTS,
    UNMARKED,
    Drop,
    RowError,
    malformed,
    place,
)
from tunegate.data.columns.flags import Flag, question_about, splitting
from tunegate.data.columns.layouts import ColumnLayout, distinct, matching_layout
from tunegate.data.columns.paths import as_step
from tunegate.data.columns.where import SYNTAX, Where
from tunegate.data.convert import Converted, Converter
from tunegate.data.formats.sheet import Sheet
from tunegate.data.shapes.dialects import SPLITS
from tunegate.data.sheet_plan import Reading
from tunegate.data.sources import open_sheets
from tunegate.data.sources.feedback import corrections, reads_feedback, scores
from tunegate.data.sources.files import split_in_name
from tunegate.errors import InputError
from tunegate.personal_data import Masks
from tunegate.records import RECORDS, Record, key, masked, opening, serialize, strings
from tunegate.store import tables
from tunegate.store.attachments import Collector
from tunegate.store.cache import cache_key
from tunegate.store.files import atomic, digest_file, remove
from tunegate.store.home import Home
from tunegate.wording import counted, did_you_mean, printable, quoted

_SMALLEST_CACHED_BYTES = 2**18
_MOST_FAULTS = 50_000
_BEARING_ON_RECORDS = {"columns", "ignore", "encoding", "forbid", "where", "redact", "system_prompt"}
_LEFT_OUT = {
    MARKED_BAD: "the answer is marked as bad, so the row is left out",
    UNMARKED: "the answer is marked neither as good nor as bad, so the row is left out",
    MARKED_TEST: "a column marks it as test data, so it is left out. "
    "To judge on such rows, give them as data.validation_source",
    CUT_OFF: "the answer was cut off, so the row is left out",
    HIDDEN: "the row is hidden in its worksheet, as by a filter, so it is left out. To train on it, show it",
    MARGIN: "the row is unlike the others, so it is left out as a further header row or a footer",
}


class SheetSummary(BaseModel):
    name: str
    rows: int
    columns: dict[str, str]
    """The column that was read for each part of a record."""
    unused: list[str]


class _Findings(BaseModel):
    """All that reading a sheet gives, besides its records."""

    summary: SheetSummary
    drops: list[Drop] = []
    notes: list[str] = []
    layouts: list[ColumnLayout] = []
    is_recalled: bool = False
    flags: list[Flag] = []
    in_condition: list[str] = []
    """The names in `data.where` that it has a column for."""
    about_rows: str = ""
    remarks: dict[str, tuple[int, str]] = {}
    """For each remark, how many rows it is about, and the place of the first."""

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None if the file is missing or damaged."""
        try:
            return cls.model_validate_json(path.read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def agrees_with(self, earlier: Sequence[ColumnLayout]) -> bool:
        """Whether these layouts would have the sheet read as it was."""
        recalled = [(own, matching_layout(earlier, [*own.parts.values(), *own.unread])) for own in self.layouts]
        return all(
            found.parts.items() <= own.parts.items() if found else not self.is_recalled for own, found in recalled
        )

    def remark(self, text: str, where: str) -> None:
        count, first = self.remarks.get(text, (0, where))
        self.remarks[text] = count + 1, first


@dataclass
class SourceReader:
    pipeline: Pipeline
    _findings: list[_Findings] = field(default_factory=list)
    _notes: list[str] = field(default_factory=list)

    @property
    def home(self) -> Home:
        return Home.of(self.pipeline)

    @property
    def sheets(self) -> list[SheetSummary]:
        return [each.summary for each in self._findings]

    @property
    def layouts(self) -> list[ColumnLayout]:
        return distinct([layout for each in self._findings for layout in each.layouts])

    def why_few(self) -> str:
        """How the sheets with a row or two were read, if that may be the cause of too few rows."""
        few = [each for each in self._findings if each.summary.rows <= 2 and each.about_rows]
        return " ".join(
            f"{each.summary.name} has {counted(each.summary.rows, 'row')}. {each.about_rows}" for each in few[:1]
        )

    def require_settled(self, reading: Reading) -> None:
        """Refuse a condition on columns that are not there, and flags that no setting explains."""
        if reading.data.where and reading.is_training:
            self._require_columns(Where(reading.data.where))
        if flags := splitting(flag for each in self._findings for flag in each.flags):
            raise InputError(f"{flags[0].source}: {question_about(flags, reading.data)}")

    def _require_columns(self, where: Where) -> None:
        found = {name for each in self._findings for name in each.in_condition}
        if missing := [name for name in where.names if name not in found]:
            hint = did_you_mean(missing[0], {name for each in self.sheets for name in each.unused})
            raise InputError(f'data.where: no row has a column "{missing[0]}".{hint}\n{SYNTAX}')
        for each in self._findings:
            is_emptied = sum(drop.reason == FILTERED for drop in each.drops) == each.summary.rows > 0
            if is_emptied and (lacking := [name for name in where.names if name not in each.in_condition]):
                raise InputError(
                    f'{each.summary.name}: it has no column "{lacking[0]}", so data.where leaves out all its rows.\n'
                    f"Add the column, or allow for rows without it, as in: {as_step(lacking[0])} == `null` || …"
                )

    @property
    def drops(self) -> list[dict[str, Any]]:
        return [dict(drop) for each in self._findings for drop in each.drops]

    @property
    def notes(self) -> list[str]:
        remarks: dict[str, tuple[int, str]] = {}
        for text, (rows, where) in (item for each in self._findings for item in each.remarks.items()):
            count, first = remarks.get(text, (0, where))
            remarks[text] = count + rows, first
        return self._notes + [
            printable(f"In {counted(n, 'row')} (first {at}), {text}.") for text, (n, at) in remarks.items()
        ]

    def records(self, source: Source, reading: Reading, attachments: Collector) -> Iterator[pa.RecordBatch]:
        """Yield the source's records in batches.

        A source may end early once it has given enough distinct records for `data.max_examples`.
        """
        if isinstance(source, FeedbackSource | TrafficSource):  # which come from the log
            return
        sample = reading.data.max_examples if reading.is_training else None
        distinct = set[int]()
        for sheet in open_sheets(
            source,
            reading.data,
            reading.kind.readers,
            root=self.pipeline.root,
            temporary=self.home.tables,
            note=self._notes.append,
            is_training=reading.is_training,
            has_enough=(lambda: len(distinct) >= sample) if sample else None,
        ):
            path = Path(sheet.name)
            is_test = not sheet.is_prose and "test" in (split_in_name(path.name)[0], SPLITS(path.parent.name))
            if is_test and reading.is_training and not reading.data.validation_source:
                self._notes.append(
                    f"{sheet.name} is trained on, despite its name. To judge on it, make it data.validation_source."
                )
            is_large = sheet.file and sheet.file.stat().st_size >= _SMALLEST_CACHED_BYTES
            read = self._cached if is_large and reading.kind.has_answers else self._converted
            for batch in read(sheet, reading, attachments):
                if sample and len(distinct) < sample:
                    distinct.update(batch["id"].to_pylist())
                yield batch

    def corrected_answers(
        self, reading: Reading, attachments: Collector, calls: Collection[int]
    ) -> Iterator[pa.RecordBatch]:
        if reading.is_training and reads_feedback(self.pipeline):
            yield from self._converted(corrections(self.pipeline, calls), reading, attachments)

    def scored_answers(self, reading: Reading, attachments: Collector) -> Iterator[pa.RecordBatch]:
        """The endpoint's answers that have a score, if the pipeline learns from those."""
        if reading.is_training and self.pipeline.traits.marks and reads_feedback(self.pipeline):
            yield from self._converted(scores(self.pipeline), reading, attachments)

    def passed_on(self, sheet: Sheet, reading: Reading, attachments: Collector) -> Iterator[pa.RecordBatch]:
        """The fallback's answers."""
        return self._converted(sheet, reading, attachments)

    def _cached(self, sheet: Sheet, reading: Reading, attachments: Collector) -> Iterator[pa.RecordBatch]:
        assert sheet.file
        settings = reading.data.model_dump(mode="json", include=_BEARING_ON_RECORDS)
        how = [settings, reading.kind.name, reading.group_by, reading.slice_by, reading.is_training]
        folder = self.home.renderings / cache_key(sheet.name, digest_file(sheet.file), how, reading.exclusion.digest)
        findings = _Findings.read(folder / "findings.json") if tables.parts(folder) else None
        if findings and (reading.data.columns or findings.agrees_with(reading.precedent.layouts)):
            self._findings.append(findings)
            self._notes += self._findings[-1].notes
        else:
            for stale in tables.parts(folder):
                remove(stale)
            earlier_notes = len(self._notes)
            tables.store(folder, RECORDS, self._converted(sheet, reading, attachments))
            self._findings[-1].notes = self._notes[earlier_notes:]
            with atomic(folder / "findings.json") as partial:
                partial.write_text(self._findings[-1].model_dump_json(), encoding="utf-8")
        yield from tables.read(tables.parts(folder)[0]).to_batches()

    def _converted(self, sheet: Sheet, reading: Reading, attachments: Collector) -> Iterator[pa.RecordBatch]:
        name = printable(sheet.name)
        converter = Converter(sheet, reading, attachments)
        found = _Findings(summary=SheetSummary(name=name, rows=0, columns={}, unused=[]), about_rows=sheet.about_rows)

        def rows() -> Iterator[dict[str, Any]]:
            count = faults = 0
            for count, (at, converted) in enumerate(converter, 1):
                source, line = (printable(f"{name}/{at}"), 0) if isinstance(at, str) else (name, at)
                row = converted if isinstance(converted, RowError) else _table_row(converted, reading.data)
                if isinstance(row, RowError):
                    detail = printable(Masks(reading.data.redact, {}).mask(row.detail))
                    found.drops.append(Drop(source=source, line=line, reason=row.reason, detail=detail))
                    faults += row.reason not in NOT_FAULTS
                    if faults > _MOST_FAULTS and faults > max(0.5, reading.data.max_dropped) * count:
                        raise InputError(
                            f"{name}: {faults:,} of its first {count:,} rows are unusable, so the rest is not read.\n"
                            f"  {found.drops[-1]}\nMend them, or raise data.max_dropped."
                        )
                    if row.reason in _LEFT_OUT:
                        found.remark(_LEFT_OUT[row.reason], place(source, line))
                    continue
                assert isinstance(converted, Converted)
                for remark in dict.fromkeys(converted.remarks):
                    found.remark(printable(remark), place(source, line))
                row["source"], row["line"] = source, line
                yield row
            shown = {part: printable(column) for part, column in converter.plan.used.items()}
            found.summary = SheetSummary(
                name=name, rows=count, columns=shown, unused=list(map(printable, converter.plan.unused()))
            )
            found.layouts, found.is_recalled = converter.plan.layouts, converter.plan.is_recalled
            found.flags, found.in_condition = (
                converter.plan.flags.flags(),
                converter.plan.names_in_condition(),
            )
            self._findings.append(found)

        return tables.batches(RECORDS, rows())


def forbidden_in(record: Record, forbid: list[str]) -> RowError | None:
    for forbidden in forbid:
        if any(forbidden in text for text in strings(record)):
            return RowError("forbidden", f"contains {quoted(forbidden)}, which data.forbid lists")
    return None


def _table_row(converted: Converted, data: Data) -> dict[str, Any] | RowError:
    record, group, slices = converted.record, converted.group, converted.slices
    if error := forbidden_in(record, data.forbid):
        return error
    if data.redact:
        record, masks = masked(record, data.redact, data.system_prompt)
        slices = masks.mask(slices)
    text = serialize(record)
    slices = list(map(printable, slices))
    try:
        return {
            "id": key(text),
            "group": key(opening(record) if group is None else group),
            "record": text,
            "labels": slices,
        }
    except UnicodeEncodeError:
        return malformed("contains bytes or escapes that are not valid text")
