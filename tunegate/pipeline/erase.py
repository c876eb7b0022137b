"""Removes the rows in `data.exclude` from all that tunegate has stored, and marks the versions trained on them."""

import html
import logging
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import compress
from typing import Any, Self

import numpy as np

from tunegate.config.schema import Pipeline
from tunegate.data.answers import answer_of
from tunegate.data.exclusion import Exclusion, require_narrow, words_of
from tunegate.data.ingest import ingest
from tunegate.data.inventory import prompt_keys
from tunegate.data.records import RECORDS, Record, gist, key, normalise, opening, records_of, serialize, strings
from tunegate.errors import InputError, TunegateError, brief, may_pass
from tunegate.registry.connection import compact_embedded
from tunegate.registry.mirror import Mirror
from tunegate.registry.promotion import Promoter
from tunegate.registry.registry import Registry
from tunegate.registry.run import Run
from tunegate.registry.version import ATTACHMENTS, HELD_OUT, LABELS, Labels, Version, VersionFolder
from tunegate.store import tables
from tunegate.store.attachments import Attachments
from tunegate.store.files import atomic, remove, scratch
from tunegate.store.home import Home
from tunegate.store.replies import Replies
from tunegate.store.tables import Keys
from tunegate.store.traffic import Exchange, Traffic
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
    """Each step can be repeated, and the work counts as done only after the last."""
    mirror, exclusion = Mirror(pipeline), Exclusion.of(pipeline)
    if not exclusion.digest:
        return
    home = mirror.home
    requests = _erased_requests(pipeline, exclusion)  # on every run, since the same person may have written again
    unchecked = [version for version in mirror.registry.versions() if not version.erasure.is_done(exclusion.digest)]
    if is_new := bool(unchecked) or not home.erased.exists() or home.erased.read_text() != exclusion.digest:
        remove(home.cache)  # or the rows would not be read again
        _erase_from_versions(mirror, unchecked, _ErasedRows.find(pipeline, exclusion), withdraw_elsewhere)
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
    found, total, doubtful = [], 0, Counter[str]()
    for each in Traffic.of(pipeline).requests() if Traffic.is_kept(pipeline) else ():
        total += 1
        if entry := exclusion.find(each.texts()):
            found.append(each)
            is_their_id = each.user and _LIKE_AN_ID.search(each.user) and exclusion.find(each.user)
            doubtful[f"has {entry}"] += not (is_their_id or entry in personal)
    if doubtful.total() >= _FEW_REQUESTS:
        require_narrow(doubtful, total, "logged requests")
    return found


def _erase_from_versions(
    mirror: Mirror, versions: list[Version], rows: "_ErasedRows", withdraw_elsewhere: Callable[[IsErased], None]
) -> None:
    """The held-out rows go last, since the reports that quote them are found by them."""
    home, folders = mirror.home, dict(_readable(mirror, versions))
    _mark_trained(mirror, [each for each in versions if each.erasure.checked != rows.exclusion.digest], folders, rows)
    held_out = {number: rows.held_out_in(folder) for number, folder in folders.items()}
    quoted = rows.records + [record for own in held_out.values() for record in own.values()]
    is_erased = _finder_of_quotes(rows, quoted, _QUOTED_CHARACTERS)
    for run in Run.all(home):
        run.withdraw(is_erased)
    compact_embedded(home)
    withdraw_elsewhere(is_erased)
    Replies(home.replies).erase(_finder_of_quotes(rows, quoted, sys.maxsize))  # which have whole prompts
    _erase_from_files(home, is_erased)
    for version in (mirror.registry.version(each.number) for each in versions):
        if version.number in folders:
            version = _purge(mirror, version, rows, held_out[version.number])
        mirror.registry.note_erasure(version, checked=rows.exclusion.digest, is_thorough=True)
    mirror.renew_purged()


def _erase_from_files(home: Home, is_erased: IsErased) -> None:
    """A service has its log open, so that is rewritten in place."""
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


def _readable(mirror: Mirror, versions: list[Version]) -> Iterator[tuple[int, VersionFolder]]:
    for version in (each for each in versions if not each.is_removed):
        try:
            yield version.number, mirror.folder(version, repair=True)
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
        kept = tables.read(ingest(unsampled, exclusion, "keep").table)
        logger.warning("data.exclude has changed, and erases %s of the data.", counted(len(records), "row"))
        openings = [*map(opening, records), *(normalise(text) for text, _ in exclusion.entries)]
        ids, prompts = (np.fromiter(map(key, texts), np.int64) for texts in (map(serialize, records), openings))
        answers = np.unique(np.fromiter((key(answer_of(record).strip()) for record in records_of(kept)), np.int64))
        return cls(exclusion, records, ids, prompts, tables.keys(kept, "id"), prompt_keys(kept), answers)

    def own_answers(self, records: Iterable[Record]) -> set[str]:
        """The answers of these erased records that no row has that stays."""
        answers = list({answer_of(record).strip() for record in records} - {""})
        return set(compress(answers, ~np.isin(list(map(key, answers)), self.kept_answers)))

    def were_trained_in(self, folder: VersionFolder) -> str:
        """Whether a version has trained on erased rows: yes, no or maybe.

        A row that has changed or left the data since cannot be searched, and may have been the person's.
        """
        had = folder.inventory()
        held_out = np.isin(had.ids, tables.keys(tables.read(folder.held_out), "id"))
        gone = np.isin(had.ids, folder.ledger().trained) & ~held_out & ~np.isin(had.ids, self.kept_ids)
        own_prompts = np.setdiff1d(self.prompts, self.kept_prompts)
        had_prompts = had.groups if had.prompts is None else had.prompts
        is_theirs = np.isin(had.ids, self.ids) | np.isin(had_prompts, own_prompts)
        return "yes" if (gone & is_theirs).any() else "maybe" if gone.any() else "no"

    def held_out_in(self, folder: VersionFolder) -> dict[int, Record]:
        """The erased among a version's held-out rows. An earlier form of a row is known by its prompt."""
        table = tables.read(folder.held_out)
        ids = tables.keys(table, "id")
        is_known = np.isin(ids, self.ids) | (np.isin(prompt_keys(table), self.prompts) & ~np.isin(ids, self.kept_ids))
        rows = zip(ids.tolist(), is_known, records_of(table), table["labels"].to_pylist(), strict=True)
        return {id_: row for id_, known, row, labels in rows if known or self.exclusion.find([*strings(row), labels])}


def _mark_trained(
    mirror: Mirror, versions: list[Version], folders: dict[int, VersionFolder], rows: _ErasedRows
) -> None:
    stored = {version.number for version in mirror.registry.versions() if not version.is_removed}
    for version in (each for each in versions if not each.is_removed):
        found = rows.were_trained_in(folders[version.number]) if version.number in folders else "maybe"
        if found == "no" and version.continues and version.parent not in stored:  # whose rows are no longer known
            found = "maybe"
        if found != "no" and version.erasure.was_trained != "yes":
            mirror.registry.note_erasure(version, was_trained=found)
    mark_descendants(mirror)
    if marked := [version.number for version in mirror.registry.versions() if version.knows_erased_rows]:
        logger.warning("Trained on erased rows, and not continued: %s.", versions_listed(marked))


def mark_descendants(mirror: Mirror) -> None:
    """Mark the versions that continue marked weights, also those of another pipeline."""

    @cache
    def in_origin(uri: str) -> str:
        _, name, number = uri.rsplit("/", 2)
        try:
            return Registry(Home(mirror.home.root, name)).version(int(number)).erasure.was_trained
        except InputError:  # it was deleted
            return "no"

    found: dict[int | None, str] = {}
    for version in mirror.registry.versions():
        own = version.erasure.was_trained
        inherited = [in_origin(version.origin)] if version.origin else []
        inherited += [found.get(version.parent, "no")] * version.continues
        found[version.number] = max([own, *inherited], key=("no", "maybe", "yes").index)
        if found[version.number] != own:
            mirror.registry.note_erasure(version, was_trained=found[version.number])
    with Promoter.open(mirror) as promoter:
        promoter.close_erased()


def _purge(mirror: Mirror, version: Version, rows: _ErasedRows, held_out: dict[int, Record]) -> Version:
    """Remove the erased from a version's labels and from its held-out rows."""
    folder, work = mirror.folder(version), mirror.home.tables
    with scratch(work) as fewer_labels:
        files = {}
        if (folder.path / LABELS).exists():
            labels, theirs = Labels.read(folder.path / LABELS), rows.own_answers([*rows.records, *held_out.values()])
            kept = [each for each in labels.answers if each not in theirs and not rows.exclusion.find(each)]
            if kept != labels.answers:
                labels.model_copy(update={"answers": kept}).write(fewer_labels)
                files[LABELS] = fewer_labels
        if held_out:
            table = tables.read(folder.held_out)
            keep = ~np.isin(tables.keys(table, "id"), list(held_out))
            if folder.attachments:  # first, since a repeated purge finds its work by the rows
                keys = [record["attachment"] for record in records_of(table, keep) if "attachment" in record]
                files[ATTACHMENTS] = Attachments(folder.attachments).store(work, keys)
            files[HELD_OUT] = tables.store(work, RECORDS, tables.select(table, keep))
        return mirror.replace_rows(version, files) if files else version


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
