"""The settings of one pipeline."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
)

from tunegate.config.data import Data, Split
from tunegate.config.endpoint import Endpoint
from tunegate.config.gate import Check, Gate
from tunegate.config.methods import METHODS, Traits
from tunegate.config.metrics import needs_expected_answer
from tunegate.config.models import Model
from tunegate.config.publishing import Publish
from tunegate.config.training import AnyTrain, SftTrain, train_settings
from tunegate.config.unattended import Notify, Schedule
from tunegate.config.values import Count, Section, Text, switch

OWN_STARTS = ("base", "champion")
FULL_MODEL_KEYS = ["train.gradients", "train.saved_precision"]


class Gc(Section):
    keep: int | None = Field(5, ge=0, description="Unneeded versions whose files stay. `null` keeps all.")
    rollbacks: Count | Literal["all"] | None = Field("all", description="Earlier champions whose files stay.")


class Settings(Section):
    """The settings under a pipeline's name in pipelines.yaml."""

    method: Text = Field("sft", description=f"One of {', '.join(METHODS)}.")
    model: Model = Model()
    start_from: Text = Field(
        "base", description="`champion` continues its own champion, and a pipeline's name that one's."
    )
    data: Data
    split: Split = Split()
    train: AnyTrain = Field(default_factory=dict, validate_default=True)
    gate: Gate = Gate()
    publish: Publish | None = None
    endpoint: Endpoint = Endpoint()
    gc: Gc = Gc()
    schedule: Schedule | None = None
    notify: Annotated[Notify | None, BeforeValidator(switch)] = Field(None, description="Send the outcomes to people.")

    @property
    def traits(self) -> Traits:
        return METHODS[self.method]

    @property
    def is_full_model(self) -> bool:
        """Whether a version is a full model, which needs no base under it."""
        return self.train.trains_all_weights

    @property
    def learns_without_answers(self) -> bool:
        """Whether it learns from a reward that does not hold an answer against the row's own."""
        return bool(self.train.reward_metric and not needs_expected_answer(self.train.reward_metric))

    def with_guards(self) -> Self:
        own = {check.metric for check in self.gate.checks if not check.data}
        checks = self.gate.checks + [Check(**guard) for guard in self.traits.guards if guard["metric"] not in own]
        return self.model_copy(update={"gate": self.gate.model_copy(update={"checks": checks})})

    @field_validator("train", mode="before")
    @classmethod
    def _as_its_method_takes_it(cls, written: Any, info: ValidationInfo) -> AnyTrain:
        if "method" not in info.data:  # which has its own error
            return SftTrain()
        return train_settings(METHODS[info.data["method"]].train, written)

    @field_validator("method")
    @classmethod
    def _known_method(cls, name: str) -> str:
        if name not in METHODS:
            raise ValueError(f"should be one of {', '.join(METHODS)}")
        return name


class Pipeline(Settings):
    """A pipeline's settings, with its name and where it lives."""

    name: str
    root: Path = Field(description="The folder that relative paths start at.")
    home: Path = Field(description="The folder that holds the state.")
    upstream: "Pipeline | None" = Field(None, description="The pipeline that `start_from` names.")
    keeps_scores: bool = Field(False, description="Whether its scored requests are training data, and never expire.")
    keeps_traffic: bool = Field(False, description="The same for its fallback's answers.")
    occasion: str | None = Field(None, description="Who has started this run, and why, for the history.")

    def chain(self) -> list["Pipeline"]:
        """The upstream pipelines and then this pipeline, in the order that they run."""
        return [*(self.upstream.chain() if self.upstream else []), self]

    def base_model_pipeline(self) -> "Pipeline | None":
        """The nearest upstream pipeline whose champion is a full model, and so this pipeline's base model."""
        return next((each for each in reversed(self.chain()[:-1]) if each.is_full_model), None)

    def with_base_model(self, folder: Path) -> Self:
        """A copy of the pipeline whose base model is in `folder`."""
        return self.model_copy(update={"model": self.model.model_copy(update={"id": str(folder)})})

    def settings(self) -> dict[str, Any]:
        """The settings to store and show: without other methods' keys, or the secrets that a source's URL may hold."""
        own = self.model_dump(mode="json", include=Settings.model_fields.keys() - {"endpoint"})
        if "lora" in own["train"]:
            own["train"]["lora"] = own["train"]["lora"] or False
        unused = self.traits.foreign_keys + ([] if self.is_full_model else FULL_MODEL_KEYS)
        for section, key in (dotted.split(".") for dotted in unused):
            (own[section] or {}).pop(key, None)
        return own
