"""Removes the rows in `data.exclude` from all that tunegate has stored, and marks the versions trained on them."""

import html
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from tunegate.config.schema import Pipeline
from tunegate.data.exclusion import Exclusion, words_of
from tunegate.data.ingest import ingest
from tunegate.data.inventory import prompt_keys
from tunegate.data.records import RECORDS, Record, gist, key, normalise, opening, records_of, serialize, strings
from tunegate.errors import InputError
from tunegate.registry.mirror import Mirror
from tunegate.registry.promotion import Promoter
from tunegate.registry.registry import Registry
from tunegate.registry.run import Run
from tunegate.registry.version import ATTACHMENTS, HELD_OUT, Version, VersionFolder
from tunegate.store import tables
from tunegate.store.attachments import Attachments
from tunegate.store.files import atomic, remove
from tunegate.store.home import Home
from tunegate.store.tables import Keys
from tunegate.store.traffic import Traffic
from tunegate.wording import counted, versions_listed

logger = logging.getLogger(__name__)
IsErased = Callable[[str], bool]
_ESCAPE = re.compile(r"\\[nrt]")
_QUOTED_CHARACTERS = 40  # every report shows at least this much of a prompt


def erase(pipeline: Pipeline, withdraw_elsewhere: Callable[[IsErased], None]) -> None:
    """Each step can be repeated, and the work counts as done only after the last."""
    mirror, exclusion = Mirror(pipeline), Exclusion.of(pipeline)
    if not exclusion.digest:
        return
    home, versions = mirror.home, mirror.registry.versions()
    unchecked = [version for version in versions if version.erasure.checked != exclusion.digest]
    if is_new := bool(unchecked) or not home.erased.exists() or home.erased.read_text() != exclusion.digest:
        remove(home.cache)  # or the rows would not be read again
        rows = _ErasedRows.find(pipeline, exclusion)
        stored = [version for version in unchecked if not version.is_removed]
        _mark_trained(mirror, stored, rows)
        held_out = {each.number: _erased_held_out(mirror.folder(each, repair=True), rows) for each in stored}
        is_erased = _finder_of_quotes(
            exclusion, rows.records + [each for own in held_out.values() for each in own.values()]
        )
        for run in Run.all(home):
            run.withdraw(is_erased)
        withdraw_elsewhere(is_erased)
        for path in (home.report, home.refused, *home.dropped.parent.glob(f"{home.name}.*.jsonl")):
            if path.exists() and is_erased(path.read_text("utf-8")):
                remove(path)
        for version in (mirror.registry.version(each.number) for each in unchecked):
            if ids := list(held_out.get(version.number, ())):
                version = _purge_held_out(mirror, version, ids)
            mirror.registry.note_erasure(version, checked=exclusion.digest)
        mirror.renew_purged()
    if Traffic.is_kept(pipeline):  # on every run, since the same person may have written again
        Traffic.of(pipeline).erase(lambda each: bool(exclusion.find(each.texts())))
    if is_new:
        for path in (home.cache, home.work):
            remove(path)
        with atomic(home.erased) as partial:
            partial.write_text(exclusion.digest)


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
    """With the groups, since release 0.1.0 knew a row only by those."""

    @classmethod
    def find(cls, pipeline: Pipeline, exclusion: Exclusion) -> Self:
        exclusion.erased = records = list[Record]()
        unsampled = pipeline.model_copy(update={"data": pipeline.data.model_copy(update={"max_examples": None})})
        kept = tables.read(ingest(unsampled, exclusion).table)
        logger.warning("data.exclude has changed, and erases %s of the data.", counted(len(records), "row"))
        openings = [*map(opening, records), *(normalise(text) for text, _ in exclusion.entries)]
        kept_prompts = np.union1d(prompt_keys(kept), tables.keys(kept, "group"))
        ids, prompts = (np.fromiter(map(key, texts), np.int64) for texts in (map(serialize, records), openings))
        return cls(exclusion, records, ids, np.setdiff1d(prompts, kept_prompts), tables.keys(kept, "id"), kept_prompts)

    def were_trained_in(self, folder: VersionFolder) -> str:
        had = folder.inventory()
        prompts = had.groups if had.prompts is None else had.prompts
        held_out = np.isin(had.ids, tables.keys(tables.read(folder.held_out), "id"))
        trained = np.isin(had.ids, folder.ledger().trained) & ~held_out & ~np.isin(had.ids, self.kept_ids)
        if (trained & (np.isin(had.ids, self.ids) | np.isin(prompts, self.prompts))).any():
            return "yes"
        return "maybe" if (trained & ~np.isin(prompts, self.kept_prompts)).any() else "no"


def _mark_trained(mirror: Mirror, versions: list[Version], rows: _ErasedRows) -> None:
    stored = {version.number for version in mirror.registry.versions() if not version.is_removed}
    for version in versions:
        folder = mirror.folder(version, repair=True)
        found = rows.were_trained_in(folder)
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
        inherited = (
            in_origin(version.origin) if version.origin else found.get(version.parent) if version.continues else None
        )
        found[version.number] = max(own, inherited or "no", key=("no", "maybe", "yes").index)
        if found[version.number] != own:
            mirror.registry.note_erasure(version, was_trained=found[version.number])
    with Promoter.open(mirror) as promoter:
        promoter.close_erased()


def _erased_held_out(folder: VersionFolder, rows: _ErasedRows) -> dict[int, Record]:
    table = tables.read(folder.held_out)
    ids = tables.keys(table, "id")
    is_known = np.isin(ids, rows.ids) | np.isin(prompt_keys(table), rows.prompts)
    found = zip(ids.tolist(), is_known, records_of(table), table["labels"].to_pylist(), strict=True)
    return {
        id_: record for id_, known, record, labels in found if known or rows.exclusion.find([*strings(record), labels])
    }


def _purge_held_out(mirror: Mirror, version: Version, ids: list[int]) -> Version:
    folder, work = mirror.folder(version), mirror.home.tables
    table = tables.read(folder.held_out)
    keep, files = ~np.isin(tables.keys(table, "id"), ids), {}
    if folder.attachments:  # first, since a repeated purge finds its work by the rows
        keys = [record["attachment"] for record in records_of(table, keep) if "attachment" in record]
        files[ATTACHMENTS] = Attachments(folder.attachments).store(work, keys)
    return mirror.replace_rows(version, files | {HELD_OUT: tables.store(work, RECORDS, tables.select(table, keep))})


def _finder_of_quotes(exclusion: Exclusion, records: list[Record]) -> IsErased:
    """A report may show only how a row begins, or a row that is listed by a column that the report does not show."""

    def openings() -> Iterator[str]:
        for record in records:
            said = (
                [each["content"] for each in record["messages"] if each["role"] == "user"]
                if "messages" in record
                else []
            )
            for text in said or [gist(record)[0]]:
                words = words_of(text[:_QUOTED_CHARACTERS])
                yield " ".join(words[:-1] if len(text) > _QUOTED_CHARACTERS else words)

    quotes = Exclusion([*exclusion.entries, *((text, "a row") for text in openings())])
    return lambda text: bool(quotes.find(f"{html.unescape(text)} {_ESCAPE.sub(' ', text)}"))
