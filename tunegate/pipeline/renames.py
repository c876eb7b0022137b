"""Refuses data in which a label goes by an old name in some exports, and by a new name in the others."""

import json
import sys

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tunegate.answers.renamed_labels import RenamedLabel, renamed_labels
from tunegate.config.schema import Pipeline
from tunegate.data.accounting import place
from tunegate.data.ingest import Records
from tunegate.errors import InputError
from tunegate.records import prompt_of, records_of
from tunegate.registry.version import VersionFolder
from tunegate.store import tables
from tunegate.store.tables import Keys, Mask
from tunegate.wording import counted, quoted

_LISTED = 10


def require_one_name(
    pipeline: Pipeline, records: Records, champion: VersionFolder | None, latest: VersionFolder | None
) -> None:
    """Two labels that a version was trained on together are settled, so a change that is meant is confirmed once."""
    if not (pipeline.gate.check_new_rows and records.answers.has_classes):
        return
    table = tables.read(records.table)
    if records.passed_on:  # each request is a source of its own, and the hard cases lack many labels
        table = table.filter(~np.isin(tables.keys(table, "id"), records.hard_case_ids()))
    if not len(table) or np.ptp(batches := _batches(table, champion)) == 0:
        return
    labels = np.fromiter(map(sys.intern, map(records.answers.stratum, records_of(table))), object, len(table))
    settled = [label for folder in (champion, latest) if folder for label in folder.answers().labels]
    found = renamed_labels(labels, batches, lambda rows: list(map(prompt_of, records_of(table, rows))), settled)
    if renamed := [each for each in found if each.old and each.new]:
        evidence = "\n".join(_evidence(table, each) for each in renamed[:_LISTED])
        otherwise = "If they are different labels, run once with --set gate.check_new_rows=false"
        names = json.dumps(pipeline.data.rename | {each.old: each.new for each in renamed}, ensure_ascii=False)
        error = InputError(f"{evidence}\nIf it is one label, set data.rename: {names}\n{otherwise}")
        error.public = f"{evidence}\nIf it is one label, set data.rename.\n{otherwise}"
        raise error


def _batches(table: pa.Table, champion: VersionFolder | None) -> Keys:
    """A number for each file, in the order of reading. The rows that a file has gained since the champion come last."""
    files = pc.index_in(table["source"], table["source"].unique()).to_numpy().astype(np.int64)
    is_new = ~np.isin(tables.keys(table, "group"), champion.inventory().groups) if champion else False
    batches: Keys = files + is_new * (files.max() + 1)
    return batches


def _evidence(table: pa.Table, renamed: RenamedLabel) -> str:
    def rows(which: Mask) -> str:
        at = int(which.argmax())
        return (
            f"{counted(int(which.sum()), 'row')}, first {place(table['source'][at].as_py(), table['line'][at].as_py())}"
        )

    old, new = quoted(renamed.old, 60), quoted(renamed.new, 60)
    return (
        f"The label {old} ({rows(renamed.old_rows)}) seems to have been renamed to {new} ({rows(renamed.new_rows)}).\n"
        f"  No export has both, and {renamed.taken_share:.0%} of the prompts with {new} are most like those with {old}."
    )
