"""Reads what earlier releases stored with a version, in today's forms. No other module knows those formats.

A version's files are never rewritten, since their digest is its identity. So they are converted when they are read.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from tunegate.answers import AnyAnswers, resolve_answers
from tunegate.answers.base import FreeText
from tunegate.answers.json_objects import JsonObjects
from tunegate.answers.labels import Labels, label_of
from tunegate.answers.spelling import canonical
from tunegate.data.ledger import Hashes, Inventory, Ledger
from tunegate.data.profile import Profile
from tunegate.gate.scores import BASE, CANDIDATE, CHAMPION, is_loss
from tunegate.records import Record, has_expected_answer, has_one_right_answer, records_of
from tunegate.store import tables
from tunegate.store.tables import Keys

_PROFILED_ROWS = 2000
_MAY_BE_PERSONAL = re.compile(r"[@,]|\d{4}|\s\S+\s+\S+\s+\S")


def report(stored: Any) -> Any:
    """Up to 0.2.0, `is_full_model` was called `is_whole`."""
    return (
        stored | {"is_full_model": stored["is_whole"]} if isinstance(stored, dict) and "is_whole" in stored else stored
    )


def gate_result(stored: Any) -> Any:
    """0.1.0 stored no gains, so they are taken from the means, without bounds."""
    if not isinstance(stored, dict) or "gains" in stored or not isinstance(metrics := stored.get("metrics"), dict):
        return stored
    ours = metrics.get(CANDIDATE, {})
    theirs = metrics.get(CHAMPION) or metrics.get(BASE, {})
    rises = {name: ours[name] - theirs[name] for name in ours if None not in (ours[name], theirs.get(name))}
    gains = {name: -rise if is_loss(name) else rise for name, rise in rises.items()}
    return stored | {
        "gains": {name: {"value": gain, "low": None, "high": None, "rows": 0} for name, gain in gains.items()}
    }


def ledger(folder: Path) -> Ledger:
    """Up to 0.2.0, a version had three tables, and its ledger did not say which kind of hash a key is.

    The version's own ids and groups are known. Any other key is entered as each kind, which can match nothing wrongly.
    """
    own, table = tables.read(folder / "inventory.arrow"), tables.read(folder / "ledger.arrow")
    ids, groups = tables.keys(own, "id"), tables.keys(own, "group")
    keys = tables.keys(table, "key")
    is_trained = table["trained"].to_numpy()

    def hashes(side: Keys) -> Hashes:
        return Hashes(np.setdiff1d(side, groups), np.setdiff1d(side, ids), np.setdiff1d(side, np.append(ids, groups)))

    trained = hashes(keys[is_trained])
    inventory = Inventory(ids, groups, learnt=np.intersect1d(trained.ids, ids))  # all that 0.1.0 can tell
    if "prompt" in own.column_names:
        inventory = replace(inventory, prompts=tables.keys(own, "prompt"))
    if (folder / "trained.arrow").exists():
        learnt = tables.keys(table := tables.read(folder / "trained.arrow"), "id")
        inventory = replace(inventory, learnt=learnt, corrections=learnt[table["is_correction"].to_numpy()])
    return Ledger(trained, hashes(keys[~is_trained]), inventory)


def answers(stored: AnyAnswers, held_out: Path) -> AnyAnswers:
    """Up to 0.2.0, a version knew nothing of JSON, and listed one-off replies among its labels.

    Its held-out rows stand in for its training rows. A label stays if one of them has it, or it is a few plain words.
    """
    every_record = records_of(tables.read(held_out))
    if stored.choices:
        repeated = set(map(label_of, every_record))
        return stored.without(lambda label: canonical(label) not in repeated and bool(_MAY_BE_PERSONAL.search(label)))
    records = _answered(islice(every_record, _PROFILED_ROWS))
    if not JsonObjects.fits(records):
        return FreeText()
    return JsonObjects().learnt(records, records).model_copy(update={"is_constrained": False})  # as it was judged


def profile(held_out: Path, system_prompt: str | None) -> Profile:
    """Up to 0.2.0, a version stored no profile, so it is made from the held-out rows."""
    records = list(islice(records_of(tables.read(held_out)), _PROFILED_ROWS))
    has_labels = (held_out.parent / str(Labels.file)).exists()
    kind = Labels() if has_labels else resolve_answers("auto", _answered(records))
    return Profile.of(records, kind, system_prompt)


def _answered(records: Iterable[Record]) -> list[Record]:
    return [record for record in records if has_one_right_answer(record) and has_expected_answer(record)]
