"""A version: its entry in the registry, and the files in its folder."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, model_validator

from tunegate.answers import KINDS, AnyAnswers
from tunegate.answers.base import FreeText
from tunegate.config.data import Columns
from tunegate.config.methods import METHODS, Traits
from tunegate.data.accounting import Rows
from tunegate.data.columns.layouts import ColumnLayout, Precedent
from tunegate.data.examples import Rendering
from tunegate.data.ledger import Inventory, Ledger
from tunegate.data.profile import Profile
from tunegate.gate.improvement import SimpleBaseline
from tunegate.gate.sequential import Looks
from tunegate.gate.takeover import Takeover
from tunegate.methods.scoring import ModelSpec
from tunegate.models.base import SCRATCH, Base
from tunegate.personal_data import Kind
from tunegate.registry import migration
from tunegate.store.files import Stored
from tunegate.training.job import CURVES, Curves, Training
from tunegate.wording import counted, flattened

REPORT, LEDGER, SEARCH = "training_report.json", "row_hashes.arrow", "search.json"
HELD_OUT, ATTACHMENTS, KNOWN_SCORES = "held_out.arrow", "held_out_attachments.arrow", "known_scores.json"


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
    """In the gate's metric, and then in accuracy if that was measured."""
    rows_needed: int | None = None
    """About how many rows would prove the gain of an undecided version."""

    _migrated = model_validator(mode="before")(migration.gate_result)


class Erasure(Stored):
    """How a version stands to `data.exclude`, in a tag of the version."""

    checked: str | None = None
    """The digest of the list that it was last held against."""
    was_trained: Literal["no", "maybe", "yes"] = "no"
    """Whether its weights have learnt from erased rows. Rows that have left the data can no longer be searched."""
    purged: list[str] = Field(default_factory=list)
    """The digest of its folder after each removal of held-out rows or labels."""
    is_thorough: bool = False
    """Whether labels and Prefect's store were purged too. If not, the list is applied again."""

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
    gate_result: GateResult | None
    origin: str | None = None
    """The URI of another pipeline's version that it started from."""
    erasure: Erasure = Erasure()
    takeover: Takeover = Takeover()
    created: datetime | None = None
    flow_run_url: str | None = None
    report_run: str | None = None
    """The MLflow run with its latest report. Release 0.2.0 did not note that."""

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
    """The rows of a version whose answers are those of `data.teacher` or `endpoint.fallback`."""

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
        if trial.error:
            return "failed"
        return "finished" if trial.is_finished else "stopped"


class Report(Stored):
    pipeline: str
    method: str
    parent: int | None
    """The champion at the time of training."""
    continues: bool
    """Whether training began from the parent's weights."""
    origin: Origin | None = None
    foundation: Origin | None = None
    """The version of another pipeline that is its base model."""
    is_full_model: bool
    base: Base
    context_length: int | None
    system_prompt: str | None
    profile: Profile | None = None
    """Read it through `VersionFolder.profile`, which makes one for a version that has none."""
    layouts: list[ColumnLayout] = Field(default_factory=list)
    """How its tables were read."""
    rendering: str | None = None
    """The digest of how its records became tokens."""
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
    calls: list[int] = Field(default_factory=list)
    """The kinds of call whose logged answers it has learnt."""
    simple_baseline: SimpleBaseline | None = None
    settings: dict[str, Any]
    training: Training
    libraries: dict[str, str]

    _migrated = model_validator(mode="before")(migration.report)

    @property
    def traits(self) -> Traits:
        return METHODS[self.method]

    @property
    def is_chat(self) -> bool:
        return self.traits.is_chat

    @property
    def redacted(self) -> list[Kind]:
        """The kinds of personal data that were masked in its rows, and so are in its requests."""
        return list(self.settings["data"].get("redact", ()))

    @property
    def base_as_trained(self) -> Base:
        """`base` has the quantization that was asked for, which may be `auto`. This has the one that was used."""
        return self.base.model_copy(
            update={"quantization": self.training.quantization, "avoids_fp16": self.training.avoids_fp16}
        )

    @property
    def adapted_base(self) -> Base | None:
        """The base that has to be loaded under the version. None for a full model, which needs none."""
        return None if self.is_full_model else self.base_as_trained

    @property
    def base_name(self) -> str:
        """The name, in a sentence, of the baseline that is not the champion."""
        if self.traits.is_classifier:
            return "guessing"
        return str(self.origin or ("the untrained model" if self.base.id == SCRATCH else "the base model"))

    @property
    def trained_on(self) -> str:
        return str(self.replay or counted(self.split["train"], "row"))

    @property
    def start(self) -> str | None:
        """The version that training began with, if it was not the base."""
        if self.continues:
            return f"version {self.parent}"
        return str(self.origin) if self.origin else None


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
        return Ledger.read(self.path / LEDGER) if (self.path / LEDGER).exists() else migration.ledger(self.path)

    def inventory(self) -> Inventory:
        return self.ledger().inventory

    def answers(self) -> AnyAnswers:
        """The version's kind of answer, with what it has learnt of them."""
        kinds = (kind.read(path) for kind in KINDS.values() if kind.file and (path := self.path / kind.file).exists())
        stored = next(kinds, FreeText())
        return stored if self.report().profile else migration.answers(stored, self.held_out)

    def profile(self) -> Profile:
        report = self.report()
        return report.profile or migration.profile(self.held_out, report.system_prompt)

    def precedent(self, method: str | None = None) -> Precedent:
        """How the version read its data. A `method` that reads other records is bound only by the labels."""
        report, labels = self.report(), self.answers().labels
        if method and METHODS[method].reads != report.traits.reads:
            return Precedent(labels=labels)
        columns = report.settings["data"].get("columns")
        return Precedent(report.layouts, labels, columns and Columns.model_validate(columns), report.calls)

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
        report = self.report()
        base = report.base_as_trained.model_copy(update={"id": base_id})
        return ModelSpec(
            base=base, rendering=self.rendering(), weights=self.path, answers=self.answers(), method=report.method
        )
