"""A version: its entry in the registry, and the files in its folder."""

import re
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import AliasChoices, BaseModel, Field

from tunegate.config.methods import METHODS
from tunegate.data.accounting import Rows
from tunegate.data.answers import as_label, label_of, without_case_and_spaces
from tunegate.data.examples import Rendering
from tunegate.data.inventory import Inventory
from tunegate.data.ledger import Ledger
from tunegate.data.profile import Profile
from tunegate.data.records import records_of
from tunegate.gate.calibration import Calibration
from tunegate.gate.sequential import Looks
from tunegate.methods.scoring import ModelSpec
from tunegate.models.base import SCRATCH, Base
from tunegate.store import tables
from tunegate.store.files import Stored
from tunegate.store.tables import Keys
from tunegate.training.job import CURVES, Curves, Training
from tunegate.wording import counted, flattened

REPORT, LEDGER, HELD_OUT, INVENTORY = "training_report.json", "ledger.arrow", "held_out.arrow", "inventory.arrow"
ATTACHMENTS, LABELS, TRAINED, SEARCH = "held_out_attachments.arrow", "labels.json", "trained.arrow", "search.json"
KNOWN_SCORES = "known_scores.json"
_PROFILED_ROWS = 2000
_PERSONAL = re.compile(r"[\s@]|\d{4}")
VersionStatus = Literal["pending", "promoted", "rejected", "undecided", "passed", "rolled_back"]


class Gain(BaseModel):
    """How much better a version was than its baseline, on the same rows. A bound is None if there were too few."""

    value: float
    low: float | None
    high: float | None
    rows: int


class GateResult(Stored):
    """What the gate last measured of a version, in a tag of the version. What was done about it is in the history."""

    gate: str
    """The fingerprint of the gate's settings."""
    reasons: list[str]
    metrics: dict[str, dict[str, float | None]]
    run_id: str
    looks: Looks | None = None
    baseline: int | None = None
    gains: dict[str, Gain] = Field(default_factory=dict)
    """In the gate's metric, and then in accuracy if that was measured. Release 0.1.0 stored none, and no baseline."""
    rows_needed: int | None = None
    """About how many rows would prove the gain of an undecided version."""


class Erasure(Stored):
    """How a version stands to `data.exclude`, in a tag of the version."""

    checked: str | None = None
    """The digest of the list that it was last held against."""
    was_trained: Literal["no", "maybe", "yes"] = "no"
    """Whether its weights have learnt from erased rows. Rows that have left the data can no longer be searched."""
    purged: list[str] = Field(default_factory=list)
    """The digest of its folder after each removal of held-out rows or labels."""
    is_thorough: bool = False
    """Whether labels and Prefect's store were purged too, which release 0.2.0 did not do."""

    def is_done(self, listed: str) -> bool:
        return self.checked == listed and self.is_thorough


class Version(BaseModel):
    number: int
    run_id: str
    description: str
    fingerprint: str
    files: str
    """The digest of its folder when it was registered, which identifies it."""
    is_removed: bool
    has_rows_apart: bool = True
    """Whether the model that MLflow serves is known to hold no text of rows."""
    parent: int | None
    continues: bool
    verdict: VersionStatus
    gate_result: GateResult | None
    origin: str | None = None
    """The URI of another pipeline's version that it started from."""
    erasure: Erasure = Erasure()
    created: datetime | None = None
    flow_run_url: str | None = None

    @property
    def digests(self) -> list[str]:
        """Each digest that its folder has had, the present one last."""
        return [self.files, *self.erasure.purged]

    @property
    def knows_erased_rows(self) -> bool:
        return self.erasure.was_trained != "no"


class Origin(BaseModel):
    """A version of another pipeline, whose weights training began with."""

    pipeline: str
    version: int
    files: str

    @property
    def uri(self) -> str:
        return f"models:/{self.pipeline}/{self.version}"

    def __str__(self) -> str:
        return f"version {self.version} of {self.pipeline}"


class Replay(BaseModel):
    """The rows that a version was trained on, if `train.replay` chose them."""

    new_rows: int
    old_rows: int
    since_full: int
    """The new rows of this version and of its predecessors, back to the last one that was trained on all rows."""

    def __str__(self) -> str:
        return f"{counted(self.new_rows, 'new row')} and a sample of {counted(self.old_rows, 'old row')}"


class TeacherRows(BaseModel):
    """The rows of a version whose answers are those of `data.teacher`."""

    model: str
    trained: int
    held_out: int

    def __str__(self) -> str:
        judged = "so the scores measure agreement with it" if self.held_out else "which have people's answers"
        return (
            f"Model-labelled by {self.model}: {self.trained:,} of the training rows, "
            f"and {f'{self.held_out:,}' if self.held_out else 'none'} of the held-out rows, {judged}."
        )


class Trial(BaseModel):
    """How one of `train.candidates` did."""

    number: int
    settings: dict[str, Any]
    steps: int
    seconds: float
    is_finished: bool
    watched_loss: float | None
    """After its last step, on the rows that the choice was made on."""
    error: str | None
    curves: Curves

    @property
    def name(self) -> str:
        return ", ".join(f"{key} {value}" for key, value in flattened(self.settings)) or "the pipeline's own settings"


class Search(Stored):
    chosen: int
    trials: list[Trial]

    def outcome_of(self, trial: Trial) -> str:
        if trial.number == self.chosen:
            return "chosen"
        return "failed" if trial.error else "finished" if trial.is_finished else "stopped"


class Report(Stored, serialize_by_alias=True):
    pipeline: str
    method: str
    parent: int | None
    """The champion at the time of training."""
    continues: bool
    """Whether training began from the parent's weights."""
    origin: Origin | None = None
    foundation: Origin | None = None
    """The version of another pipeline that is its base model."""
    is_full_model: bool = Field(
        validation_alias=AliasChoices("is_whole", "is_full_model"), serialization_alias="is_whole"
    )
    """Stored under the key that release 0.1.0 gave it."""
    base: Base
    context_length: int | None
    system_prompt: str | None
    profile: Profile | None = None
    """Read it through `VersionFolder.profile`, since releases up to 0.2.0 stored none."""
    rendering: str | None = None
    """The digest of how its records became tokens. Release 0.1.0 stored none."""
    own: dict[str, Any]
    """The method's own settings, from `Rendering.own`."""
    fingerprint: str
    data_fingerprint: str
    excluded: str | None = None
    """The digest of the list in `data.exclude` that its rows were filtered by."""
    rows: Rows
    split: dict[str, int]
    replay: Replay | None = None
    teacher: TeacherRows | None = None
    settings: dict[str, Any]
    training: Training
    libraries: dict[str, str]

    @property
    def is_chat(self) -> bool:
        return METHODS[self.method].is_chat

    @property
    def base_as_trained(self) -> Base:
        """`base` has the quantization that was asked for, which may be `auto`. This has the one that was used."""
        return self.base.model_copy(update={"quantization": self.training.quantization})

    @property
    def base_name(self) -> str:
        """The name, in a sentence, of the baseline that is not the champion."""
        return str(self.origin or ("the untrained model" if self.base.id == SCRATCH else "the base model"))

    @property
    def trained_on(self) -> str:
        return str(self.replay or counted(self.split["train"], "row"))

    @property
    def start(self) -> str | None:
        """The version that training began with, if it was not the base."""
        return f"version {self.parent}" if self.continues else str(self.origin) if self.origin else None


class Labels(Stored):
    """The answers that a version was trained to choose among, and how sure its choice is."""

    answers: list[str]
    calibration: Calibration
    are_repeated: bool = False
    """Whether several prompts had each answer. Release 0.2.0 listed one-off replies too."""

    def respelled(self, correction: str) -> str | None:
        """The one label that differs from the correction only in case or spacing, if there is one."""
        typed = without_case_and_spaces(correction)
        alike = [answer for answer in self.answers if without_case_and_spaces(answer) == typed]
        return alike[0] if len(alike) == 1 and alike != [correction] else None


class KnownScores(Stored):
    """What an adapter makes of a few prompts on the base that it was judged on. No prompt is a row of the data."""

    prompts: list[list[int]]
    likeliest: list[dict[int, float]]
    """For each prompt, the likeliest next tokens with their log-probabilities."""


@dataclass(frozen=True)
class VersionFolder:
    path: Path

    @property
    def held_out(self) -> Path:
        return self.path / HELD_OUT

    @property
    def attachments(self) -> list[Path]:
        return list(self.path.glob(ATTACHMENTS))

    def report(self) -> Report:
        return Report.read(self.path / REPORT)

    def ledger(self) -> Ledger:
        return Ledger.read(self.path / LEDGER)

    def inventory(self) -> Inventory:
        return Inventory.read(self.path / INVENTORY)

    def trained_rows(self) -> tuple[Keys, Keys]:
        """The ids of its training split, and of the corrections among those."""
        if not (self.path / TRAINED).exists():  # release 0.1.0, whose ledger also has the rows of earlier champions
            return np.intersect1d(self.ledger().trained, self.inventory().ids), np.empty(0, np.int64)
        table = tables.read(self.path / TRAINED)
        ids = tables.keys(table, "id")
        return ids, ids[table["is_correction"].to_numpy()]

    def labels(self) -> Labels | None:
        if not (self.path / LABELS).exists():
            return None
        labels = Labels.read(self.path / LABELS)
        if not labels.are_repeated:  # only an answer that a held-out row has too, or a bare name, is no one-off reply
            held_out = set(map(label_of, records_of(tables.read(self.held_out))))
            labels.answers = [
                each for each in labels.answers if as_label(each) in held_out or not _PERSONAL.search(each)
            ]
        return labels if labels.answers else None

    def profile(self) -> Profile:
        """If the version has none stored, its held-out rows stand in for its training rows."""
        report = self.report()
        if report.profile:
            return report.profile
        records = list(islice(records_of(tables.read(self.held_out)), _PROFILED_ROWS))
        return Profile.of(records, records, report.system_prompt)

    def known_scores(self) -> KnownScores | None:
        return KnownScores.read(self.path / KNOWN_SCORES) if (self.path / KNOWN_SCORES).exists() else None

    def search(self) -> Search | None:
        return Search.read(self.path / SEARCH) if (self.path / SEARCH).exists() else None

    def curves(self) -> Curves:
        return Curves.read(self.path / CURVES)

    def rendering(self) -> Rendering:
        report = self.report()
        return Rendering(
            tokenizer=self.path,
            system_prompt=self.profile().system_prompt,
            max_length=report.context_length or 2**31 - 1,
            trust_remote_code=report.base.trust_remote_code,
            own=report.own,
        )

    def spec(self, base_id: str) -> ModelSpec:
        """The model as it is served. `base_id` is where its base is now."""
        base = self.report().base_as_trained.model_copy(update={"id": base_id})
        return ModelSpec(base=base, rendering=self.rendering(), weights=self.path)
