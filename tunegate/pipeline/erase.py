"""Removes the rows in `data.exclude` from all that tunegate has stored, and marks the versions trained on them.

Versions are checked when the list has changed, or when they have not been checked against it yet. The sources are
ingested again without sampling, to find the records that the list matches. From the hashes in its ledger, each version
is marked as trained on them (yes, no or maybe), and the mark passes to the versions that continue its weights. Then
text that quotes an erased row is removed from MLflow's runs, Prefect, the teacher's and judge's cached replies, reports
and logs. Next, each version's held-out rows and stored answers are rewritten without those rows. Last, the cache and
the checkpoints are deleted, and the list's digest is saved.

The endpoint's traffic log is searched on every run. No weights are changed: marked versions are not continued.
"""

import html
import logging
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import compress
from pathlib import Path
from typing import Any, Self

import numpy as np

from tunegate.answers.spelling import listed_labels
from tunegate.config.schema import Pipeline
from tunegate.data.exclusion import Exclusion, require_narrow, words_of
from tunegate.data.ingest import ingest
from tunegate.data.ledger import prompt_keys
from tunegate.errors import InputError, TunegateError, brief, may_pass
from tunegate.personal_data import pseudonym
from tunegate.records import (
    RECORDS,
    Chat,
    Record,
    answer_of,
    gist,
    key,
    masked,
    normalise,
    opening,
    records_of,
    serialize,
    strings,
)
from tunegate.registry.connection import compact_embedded
from tunegate.registry.pointer import mirrored_precedent
from tunegate.registry.registry import Registry
from tunegate.registry.run import Run
from tunegate.registry.version import ATTACHMENTS, HELD_OUT, Version, VersionFolder
from tunegate.store import tables
from tunegate.store.attachments import Attachments
from tunegate.store.exchanges import Exchange
from tunegate.store.files import atomic, remove, scratch
from tunegate.store.home import Home
from tunegate.store.replies import Replies
from tunegate.store.tables import Keys
from tunegate.store.traffic import Traffic
from tunegate.wording import counted, excerpt, versions_listed

logger = logging.getLogger(__name__)
IsErased = Callable[[str], bool]
_ESCAPE = re.compile(r"\\(?:[nrt]|u00(?:3c|5b))")
_LIKE_AN_ID = re.compile(r"[\d@]")
_SURELY_AN_ID = re.compile(r"\w@\w|\d{5}")
_FEW_REQUESTS = 10
_SHORTEST_QUOTE = 16
_QUOTED_CHARACTERS = 40  # every report shows at least this much of a prompt


def erase(pipeline: Pipeline, withdraw_elsewhere: Callable[[IsErased], None]) -> None:
    """Apply `data.exclude` to all stored copies. `withdraw_elsewhere` does so for Prefect's store.

    Each step is idempotent, and the list is recorded as applied only after the last, so a crash is safe.
    """
    registry, exclusion = Registry.of(pipeline), Exclusion.of(pipeline)
    if not exclusion.digest:
        return
    home = registry.home
    requests = _erased_requests(pipeline, exclusion)  # on every run, since the same person may have written again
    unchecked = [
        version for version in registry.snapshot().versions.values() if not version.erasure.is_done(exclusion.digest)
    ]
    is_new = bool(unchecked) or not home.erased.exists() or home.erased.read_text() != exclusion.digest
    if is_new:
        remove(home.cache)  # or the rows would not be read again
        rows = _ErasedRows.find(pipeline, exclusion)
        if fixes := _erased_fixes(pipeline, rows):  # which were among the rows that stay
            Traffic.of(pipeline).erase(fixes)
            remove(home.cache)
            rows = _ErasedRows.find(pipeline, exclusion)
        _erase_from_versions(registry, unchecked, rows, withdraw_elsewhere)
    if requests:
        Traffic.of(pipeline).erase([each.id for each in requests])
        corrected = sum(each.correction is not None for each in requests)
        logger.warning(
            "data.exclude erases %s, with %s.",
            counted(len(requests), "logged request"),
            counted(corrected, "correction"),
        )
    if is_new:
        if unused := sorted({place for _, place in exclusion.entries} - exclusion.found):
            logger.warning("Nothing has the words on %s. They may be erased already.", excerpt(", ".join(unused), 300))
        for path in (home.cache, home.work):
            remove(path)
        with atomic(home.erased) as partial:
            partial.write_text(exclusion.digest)


def _erased_requests(pipeline: Pipeline, exclusion: Exclusion) -> list[Exchange]:
    """The logged requests that have an entry of the list. An entry that most of them have is refused.

    One person may well have sent most of a few requests, or most of all under their own `user` or address.
    """
    personal = {place for text, place in exclusion.entries if _SURELY_AN_ID.search(text)}
    pseudonyms = {pseudonym(text): place for text, place in exclusion.entries}
    found = []
    total = 0
    doubtful = Counter[str]()
    for each in Traffic.of(pipeline).requests() if Traffic.is_kept(pipeline) else ():
        total += 1
        if hashes := pseudonyms.keys() & {each.user, *each.chat.get("pseudonyms", ())}:
            exclusion.found.update(pseudonyms[own] for own in hashes)
            found.append(each)
        elif entry := exclusion.find(each.texts()):
            found.append(each)
            is_their_id = each.user and _LIKE_AN_ID.search(each.user) and exclusion.find(each.user)
            doubtful[f"has {entry}"] += not (is_their_id or entry in personal)
    if doubtful.total() >= _FEW_REQUESTS:
        require_narrow(doubtful, total, "logged requests")
    return found


def _erased_fixes(pipeline: Pipeline, rows: "_ErasedRows") -> list[str]:
    """The ids of the fixes of erased rows. A fix lacks its row's other cells, so the list itself may not match it."""
    fixes = Traffic.of(pipeline).fixes() if Traffic.is_kept(pipeline) else ()
    erased = {opening(masked(record, pipeline.data.redact, pipeline.data.system_prompt)[0]) for record in rows.records}
    return [each.id for each in fixes if opening(Chat(messages=each.chat["messages"])) in erased]


def _erase_from_versions(
    registry: Registry, versions: list[Version], rows: "_ErasedRows", withdraw_elsewhere: Callable[[IsErased], None]
) -> None:
    """Mark the versions that were trained on erased rows, and purge their files and all that quotes the rows.

    The held-out rows go last, since the reports that quote them are found by them.
    """
    home = registry.home
    folders = dict(_readable(registry, versions))
    _mark_trained(registry, [each for each in versions if each.erasure.checked != rows.exclusion.digest], folders, rows)
    held_out = {number: rows.held_out_in(folder) for number, folder in folders.items()}
    quoted = rows.records + [record for own in held_out.values() for record in own.values()]
    is_erased = _finder_of_quotes(rows, quoted, _QUOTED_CHARACTERS)
    for run in Run.all(home):
        run.withdraw(is_erased)
    compact_embedded(home)
    withdraw_elsewhere(is_erased)
    Replies(home.replies).erase(_finder_of_quotes(rows, quoted, sys.maxsize))  # which have whole prompts
    _erase_from_files(home, is_erased)
    with registry.writing() as writer:
        for version in (writer.now.versions[each.number] for each in versions):
            if version.number in folders:
                with scratch(home.tables) as work:
                    if files := _purged_files(folders[version.number], rows, held_out[version.number], work):
                        writer.replace_rows(version, files)
            writer.note_erasure(version.number, checked=rows.exclusion.digest, is_thorough=True)
    registry.renew_purged()


def _erase_from_files(home: Home, is_erased: IsErased) -> None:
    """Delete the reports and row listings that quote an erased row, and drop such lines from the services' logs.

    A log is rewritten in place, since its service has it open.
    """
    for path in (home.report, home.overview, *home.dropped.parent.glob(f"{home.name}.*.jsonl")):
        if path.exists() and is_erased(path.read_text("utf-8")):
            remove(path)
    for path in home.service_log("*").parent.glob("*.log"):
        with path.open("rb+") as log:
            lines = log.readlines()
            if len(kept := [line for line in lines if not is_erased(line.decode(errors="replace"))]) < len(lines):
                log.seek(0)
                log.writelines(kept)
                log.truncate()


def _readable(registry: Registry, versions: list[Version]) -> Iterator[tuple[int, VersionFolder]]:
    for version in (each for each in versions if not each.is_removed):
        try:
            yield version.number, registry.folder(version, repair=True)
        except TunegateError as error:
            if may_pass(error):
                raise
            logger.warning("Version %d cannot be purged, so remove its files. %s", version.number, brief(error))


@dataclass(frozen=True)
class _ErasedRows:
    exclusion: Exclusion
    records: list[Record]
    """Those that are still in the sources."""
    ids: Keys
    prompts: Keys
    """The keys of their prompts, and of each entry, which may be the whole prompt of a row that is gone."""
    kept_ids: Keys
    kept_prompts: Keys
    kept_answers: Keys

    @classmethod
    def find(cls, pipeline: Pipeline, exclusion: Exclusion) -> Self:
        exclusion.erased = records = list[Record]()
        unsampled = pipeline.model_copy(update={"data": pipeline.data.model_copy(update={"max_examples": None})})
        kept = tables.read(ingest(unsampled, exclusion, "keep", mirrored_precedent(pipeline)).table)
        logger.warning("data.exclude has changed, and erases %s of the data.", counted(len(records), "row"))
        openings = [*map(opening, records), *(normalise(text) for text, _ in exclusion.entries)]
        ids, prompts = (np.fromiter(map(key, texts), np.int64) for texts in (map(serialize, records), openings))
        answers = np.unique(
            np.fromiter((key(text) for record in records_of(kept) for text in _answered(record)), np.int64)
        )
        return cls(exclusion, records, ids, prompts, tables.keys(kept, "id"), prompt_keys(kept), answers)

    def own_answers(self, records: Iterable[Record]) -> set[str]:
        """The answers that only these erased records have, and no remaining row."""
        answers = list({text for record in records for text in _answered(record)} - {""})
        return set(compress(answers, ~np.isin(list(map(key, answers)), self.kept_answers)))

    def were_trained_in(self, folder: VersionFolder) -> str:
        """Whether a version has trained on erased rows: yes, no or maybe.

        A row that has changed or left the data since cannot be searched, and may have been the person's.
        """
        had = folder.inventory()
        held_out = np.isin(had.ids, tables.keys(tables.read(folder.held_out), "id"))
        gone = np.isin(had.ids, folder.ledger().trained.ids) & ~held_out & ~np.isin(had.ids, self.kept_ids)
        own_prompts = np.setdiff1d(self.prompts, self.kept_prompts)
        had_prompts = had.prompts if len(had.prompts) else had.groups
        is_theirs = np.isin(had.ids, self.ids) | np.isin(had_prompts, own_prompts)
        if (gone & is_theirs).any():
            return "yes"
        return "maybe" if gone.any() else "no"

    def held_out_in(self, folder: VersionFolder) -> dict[int, Record]:
        """The erased among a version's held-out rows. An earlier form of a row is known by its prompt."""
        table = tables.read(folder.held_out)
        ids = tables.keys(table, "id")
        is_known = np.isin(ids, self.ids) | (np.isin(prompt_keys(table), self.prompts) & ~np.isin(ids, self.kept_ids))
        rows = zip(ids.tolist(), is_known, records_of(table), table["labels"].to_pylist(), strict=True)
        return {id_: row for id_, known, row, labels in rows if known or self.exclusion.find([*strings(row), labels])}


def _answered(record: Record) -> list[str]:
    """A record's answer, and each label in it if it is a set."""
    answer = answer_of(record).strip()
    return [answer, *(listed_labels(answer) or ())]


def _mark_trained(
    registry: Registry, versions: list[Version], folders: dict[int, VersionFolder], rows: _ErasedRows
) -> None:
    with registry.writing() as writer:
        stored = {number for number, version in writer.now.versions.items() if not version.is_removed}
        for version in (each for each in versions if not each.is_removed):
            found = rows.were_trained_in(folders[version.number]) if version.number in folders else "maybe"
            if found == "no" and version.continues and version.parent not in stored:  # whose rows are no longer known
                found = "maybe"
            if found != "no" and version.erasure.was_trained != "yes":
                writer.note_erasure(version.number, was_trained=found)
    mark_descendants(registry)
    if marked := [version.number for version in registry.snapshot().versions.values() if version.knows_erased_rows]:
        logger.warning("Trained on erased rows, and not continued: %s.", versions_listed(marked))


def mark_descendants(registry: Registry) -> None:
    """Mark the versions that continue marked weights, also those of another pipeline."""

    @cache
    def in_origin(uri: str) -> str:
        _, name, number = uri.rsplit("/", 2)
        try:
            return Registry(Home(registry.home.root, name)).version(int(number)).erasure.was_trained
        except InputError:  # it was deleted
            return "no"

    found: dict[int | None, str] = {}
    with registry.writing() as writer:
        for number, version in list(writer.now.versions.items()):
            marks = [version.erasure.was_trained, in_origin(version.origin) if version.origin else "no"]
            if version.continues:
                marks.append(found.get(version.parent, "no"))
            found[number] = max(marks, key=("no", "maybe", "yes").index)
            if found[number] != version.erasure.was_trained:
                writer.note_erasure(number, was_trained=found[number])
        writer.close_erased()


def _purged_files(folder: VersionFolder, rows: _ErasedRows, held_out: dict[int, Record], work: Path) -> dict[str, Path]:
    """The version's files that have erased text, written into `work` without it: its answers and held-out rows."""
    files = {}
    answers = folder.answers()
    theirs = rows.own_answers([*rows.records, *held_out.values()])
    if answers.file and (folder.path / answers.file).exists():
        stored = answers.read(folder.path / answers.file)
        kept = stored.without(lambda text: text in theirs or bool(rows.exclusion.find(text)))
        if kept != stored:
            files[answers.file] = work / answers.file
            kept.write(work / answers.file)
    if held_out:
        table = tables.read(folder.held_out)
        keep = ~np.isin(tables.keys(table, "id"), list(held_out))
        if folder.attachments:  # first, since a repeated purge finds its work by the rows
            keys = [record["attachment"] for record in records_of(table, keep) if "attachment" in record]
            files[ATTACHMENTS] = Attachments(folder.attachments).store(work, keys)
        files[HELD_OUT] = tables.store(work, RECORDS, tables.select(table, keep))
    return files


def _finder_of_quotes(rows: _ErasedRows, records: list[Record], characters: int) -> IsErased:
    """A test of whether a text has an entry of the list, or the first `characters` of a prompt or a reply of theirs.

    A report may show only how a row begins, or a row that is listed by a column that the report does not show.
    """

    def texts() -> Iterator[str]:
        for record in records:
            turns: Any = record.get("messages", [])
            said = [each["content"] for each in turns if each["role"] == "user"]
            telling = [text for text in said if len(text) >= _SHORTEST_QUOTE]  # any report has a "no" in it
            yield from telling or [max(said, key=len, default=gist(record)[0])]
        yield from (text for text in rows.own_answers(records) if len(text) >= _SHORTEST_QUOTE)

    def opening_of(text: str) -> str:
        words = words_of(text[:characters])
        return " ".join(words[:-1] if len(text) > characters else words)

    quotes = Exclusion([*rows.exclusion.entries, *((opening_of(text), "a row") for text in texts())])
    return lambda text: bool(quotes.find(f"{html.unescape(text)} {_ESCAPE.sub(' ', text)}"))
