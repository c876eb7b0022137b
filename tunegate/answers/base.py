"""`Answers`, which owns all that depends on what an answer is. Its own behaviour is that of free text."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, Field

from tunegate.answers.calibration import OWN_PROBABILITY, Calibration, Prior, ScopeLimit
from tunegate.answers.renaming import Renaming
from tunegate.answers.schemas import JsonForm, Schema
from tunegate.answers.screening import AnsweredRows, TextRows, diagnose_texts
from tunegate.answers.spelling import as_text, canonical, is_broken_json
from tunegate.errors import InputError
from tunegate.records import Record
from tunegate.store.files import Stored
from tunegate.store.tables import Mask, Texts


class Correction(NamedTuple):
    """A person's answer to a request, once it has been checked."""

    text: str
    """What to record."""
    is_respelled: bool = False
    """Whether that is a known label, which was typed in another spelling."""
    is_new_label: bool = False
    new_keys: tuple[str, ...] = ()


class Input(NamedTuple):
    """One field of a form."""

    name: str
    title: str
    value: str | list[str]
    kind: Literal["line", "long", "several"] = "line"
    options: Sequence[str] = ()


class Breakdown(NamedTuple):
    """A table in the report."""

    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1
    """How many columns, from the left, hold the user's text. The others hold figures."""


class FieldEvidence(NamedTuple):
    """What a model has written in one field of a JSON answer."""

    is_null: bool
    log_probability: float


class Evidenced(NamedTuple):
    """A version's constrained answer, with all that its confidence goes by."""

    text: str
    expected: str
    log_probability: float
    familiarity: float
    fields: Mapping[str, FieldEvidence]


class FieldSummary(BaseModel):
    path: str
    holds: str
    null_share: float
    """Of the rows, those in which the field is null, empty or absent."""


class Answers(Stored):
    """A kind of answer. A new kind overrides what differs from free text.

    Ingest makes one that knows its kind, and none of the rows' values. `learnt` gives one that knows a version's
    answers too, such as its labels. That is stored with the version, and the gate and the endpoint both decode by it.
    """

    kind: str
    """The value of `data.answers`."""
    calibration: Calibration | None = Field(None, exclude_if=lambda calibration: calibration is None)

    file: ClassVar[str | None] = None
    """The file in a version's folder that holds what was learnt. Without one, the version is read as free text."""
    is_structured: ClassVar[bool] = False
    """Whether an answer is plainly right or wrong. If so, the report lists the wrong ones."""
    has_classes: ClassVar[bool] = False
    """Whether rows have a `stratum`."""
    are_sets: ClassVar[bool] = False
    """Whether an answer may have any number of labels."""
    gate_metric: ClassVar[str | None] = None
    """What the gate goes by instead of the loss, unless `gate.metric` is set."""
    value_metric: ClassVar[str | None] = None
    """The metric that gives credit for parts of an answer, if a whole one is too often wrong to tell much."""
    reported_metrics: ClassVar[tuple[str, ...]] = ()
    """Measured beside the gate's own metrics. They decide nothing."""
    own_metrics: ClassVar[tuple[str, ...]] = ()
    """The metrics that only this kind can be scored on."""
    screening_metrics: ClassVar[tuple[str, ...]] = ()
    """What `diagnose` needs of the champion besides its loss."""
    loss_cap: ClassVar[float | None] = None
    """The most that one row's loss counts in the gate's test, in nats."""
    must_beat_commonest: ClassVar[bool] = False
    """Whether a first version has to beat always giving the commonest answer."""

    # Reading the data

    @classmethod
    def fits(cls, sample: Sequence[Record]) -> bool:
        """Whether `data.answers: auto` chooses this kind for these answered records."""
        return True

    def for_training(self, sample: Sequence[Record], schema: Schema | None) -> Self:
        """A copy that knows the form that training rows are held to. `schema` is that of `data.schema`."""
        return self

    def normalise(self, answer: str) -> str:
        """The spelling in which two answers are compared."""
        return canonical(answer)

    def agree(self, given: str, wanted: str) -> bool:
        """Whether two answers under today's names are the same, but for their spelling."""
        return self.normalise(self.as_judged(given, wanted, Renaming({}))) == self.normalise(wanted)

    def members(self, answer: str) -> Sequence[str]:
        """The normalised labels that an answer counts as, for precision and recall."""
        return [self.normalise(answer)]

    def compared(self, expected: str, given: str) -> tuple[Set[Hashable], Set[Hashable]]:
        """What F1 counts in each of two answers. That which both sets have is right."""
        return set(self.members(expected)), set(self.members(given))

    def respellings(self, answers: Iterable[str], served: Collection[str], *, is_declared: bool) -> dict[str, str]:
        """The usual spelling of each of the rows' answers that is a stray one. `served` has the champion's labels."""
        return {}

    def validator(self, sample: Sequence[Record], *, is_declared: bool) -> Callable[[str, bool], str | None] | None:
        """A function of an answer and of whether it is a correction, which says why its row is dropped, if it is.

        `is_declared` says that `data.answers` names this kind. Raises an InputError if that cannot be meant.
        """
        return None

    def stratum(self, record: Record) -> str:
        """The record's class, by which the split and a replay's sample are stratified. Empty if it has none."""
        return ""

    def classes(self, records: Iterable[Record]) -> set[str]:
        """The strata that are real classes, and no single row's own."""
        return set()

    def warnings(self, rows: Callable[[], Iterator[tuple[str, str]]], classes: Collection[str]) -> Iterator[str]:
        """What the data's owner would want to mend. `rows` gives each row's place and answer."""
        return iter(())

    def field_summaries(self, records: Iterable[Record]) -> list[FieldSummary]:
        return []

    def diagnose(self, old: TextRows, held_out: AnsweredRows, new: AnsweredRows) -> str | None:
        """What is wrong with a batch of new rows, if it looks broken."""
        return diagnose_texts(old, held_out, new)

    # Making a version

    def learnt(self, usable: Iterable[Record], trained: Iterable[Record]) -> Self:
        """The answers of a version that is trained on `trained`. `usable` has the held-out records too."""
        return self

    def calibrated(self, held_out: Sequence[Evidenced], scope: ScopeLimit) -> Self:
        """A copy whose confidence is fitted to the version's answers to its held-out rows."""
        return self.model_copy(update={"calibration": self._calibration(held_out, scope, OWN_PROBABILITY)})

    def are_right(self, given: Sequence[Evidenced]) -> Mask:
        return np.array([self.normalise(each.text) == self.normalise(each.expected) for each in given], bool)

    def _calibration(self, given: Sequence[Evidenced], scope: ScopeLimit | None, prior: Prior) -> Calibration:
        log_probabilities = np.array([each.log_probability for each in given], float)
        return Calibration.fit(
            log_probabilities, self.are_right(given), scope, [each.familiarity for each in given], prior
        )

    def without(self, is_erased: Callable[[str], bool]) -> Self:
        """A copy that holds none of the texts that have been erased."""
        return self

    # Answering

    def renamed(self, rename: Renaming) -> Self:
        """A copy that knows its answers by the names under which they are served."""
        return self

    def own_spellings(self, expected: str, rename: Renaming) -> list[str]:
        """What else the version may write that counts as this answer, since it was trained on other names."""
        return rename.old_labels(expected)

    def as_judged(self, written: str, expected: str, rename: Renaming) -> str:
        """What the version wrote, as it is compared with the expected answer."""
        return rename(written)

    @property
    def choices(self) -> list[str]:
        """The only answers that may be given. Empty if any may. An answer that is chosen has a confidence."""
        return []

    @property
    def form(self) -> JsonForm | None:
        """What a JSON answer is constrained to. Such an answer has a confidence too."""
        return None

    @property
    def has_confidence(self) -> bool:
        """Whether a version says how sure it is. Only then can it have a threshold."""
        return self.calibration is not None

    @property
    def labels(self) -> list[str]:
        """The labels that answers consist of, sorted. Empty if they have none."""
        return self.choices

    def columns(self) -> dict[str, int]:
        """The index in `labels` of each of the `members` that has one."""
        return {self.normalise(label): at for at, label in enumerate(self.labels)}

    def confidence(self, answer: str, log_probability: float, familiarity: float = 0) -> float | None:
        """The chance that a chosen answer is right. None for one that was cut short."""
        is_whole = answer in self.choices or not self.choices
        return self.calibration.confidence(log_probability, familiarity) if self.calibration and is_whole else None

    def field_confidences(self, evidence: Mapping[str, FieldEvidence]) -> dict[str, float]:
        """The chance that each field is right."""
        return {}

    def correction(self, given: Any) -> Correction:
        """What to record for a text, an object or a list that a person gives. Raises an InputError if it is unfit."""
        text = as_text(given)
        if is_broken_json(text):
            raise InputError("This opens like JSON, and is not valid as that.")
        return Correction(text)

    def inputs(self, answer: str) -> list[Input]:
        """The form in which a person corrects this answer."""
        return [Input("answer", "The right answer", answer, "long")]

    def entered(self, form: Mapping[str, Sequence[str]]) -> Any:
        """What a filled-in form gives to `correction`. Its field `given` has the answer that the form was made for."""
        if not (text := "".join(form.get("answer", ())).strip()):
            raise InputError("The answer is empty.")
        return text

    # Reporting

    def commonest(self, expected: Texts) -> str:
        """The best answer that ignores the prompt."""
        return str(Counter(sorted(expected)).most_common(1)[0][0])

    def headline(self, expected: Texts, given: Texts) -> str | None:
        """A clause on the `value_metric` of normalised answers."""
        return None

    def breakdowns(self, expected: Texts, answers: Mapping[str, Texts]) -> list[Breakdown]:
        """The report's tables on normalised answers. `answers` is by the models' names, with the candidate first."""
        return []


class FreeText(Answers):
    kind: Literal["text"] = "text"
