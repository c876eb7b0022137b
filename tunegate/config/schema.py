"""The settings of one pipeline."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    WrapSerializer,
    field_validator,
    model_validator,
)

from tunegate.config.methods import LIKELIHOODS, METHODS, Traits
from tunegate.config.models import Model
from tunegate.config.publishing import Publish
from tunegate.config.training import WITHOUT_EFFECT_ON_WEIGHTS, Train
from tunegate.config.unattended import Notify, Schedule
from tunegate.config.values import Count, Number, Section, Text, listed, switch
from tunegate.wording import redacted

_OF_ANSWERS = ("exact_match", "token_f1", "rouge_l", "json_valid", "tool_call_match", "stop_rate")
SHARES = (*_OF_ANSWERS, "preference_accuracy")
METRICS = tuple(dict.fromkeys(["loss", *_OF_ANSWERS, *LIKELIHOODS]))
OWN_STARTS = ("base", "champion")


class Columns(Section):
    prompt: Text | None = Field(None, description="What the user says.")
    input: Text | None = Field(None, description="Appended to the prompt after a blank line.")
    completion: Text | None = Field(None, description="What the model should answer.")
    system: Text | None = Field(None, description="The row's own system prompt.")
    history: Text | None = Field(None, description="Earlier turns, as [prompt, answer] pairs.")
    reasoning: Text | None = Field(None, description="The reasoning that precedes the answer.")
    messages: Text | None = Field(None, description="A whole conversation.")
    tools: Text | None = Field(None, description="The tools that the conversation may call.")
    text: Text | None = Field(None, description="Plain text, trained on from end to end.")
    chosen: Text | None = Field(None, description="The better answer of a pair.")
    rejected: Text | None = Field(None, description="The worse answer of a pair.")

    @model_validator(mode="after")
    def _one_shape(self) -> Self:
        named = set(self.model_dump(exclude_none=True))
        pair = {"prompt", "completion"}
        if self.chosen or self.rejected:
            if not (self.chosen and self.rejected) or named & {"completion", "reasoning", "messages", "text"}:
                raise ValueError("a pair has both chosen and rejected, and its prompt, if any, under prompt")
            if len({self.prompt, self.chosen, self.rejected}) < 3:
                raise ValueError("prompt, chosen and rejected must be different columns")
        elif not (
            named == {"text"}
            or {"messages"} <= named <= {"messages", "system", "tools"}
            or (pair <= named and not named & {"messages", "text"})
        ):
            raise ValueError("name either prompt and completion, or messages, or text")
        if self.prompt and self.prompt == self.completion:
            raise ValueError("prompt and completion must be different columns")
        return self


class HubSource(Section):
    hub: Text = Field(description="Id or URL of a dataset on the Hub.")
    subset: Text | None = Field(None, description="The dataset's subset, if it has several.")
    split: Text | None = Field(None, description="The split to read. Default: train.")
    revision: Text | None = Field(None, description="Branch, tag or commit.")


class SqlSource(Section):
    sql: Text = Field(description="A query that returns the rows.")
    url_env: Text = Field("DATABASE_URL", description="The environment variable that holds the SQLAlchemy URL.")


def _source(value: Any) -> Any:
    """Validate a long form by its own model, so that an error names one key and not every alternative."""
    if isinstance(value, dict):
        return (SqlSource if "sql" in value else HubSource).model_validate(value)
    return str(value) if isinstance(value, Path) else value


def _without_secrets(source: Any, as_usual: Callable[[Any], Any]) -> Any:
    """JSON is what reaches Prefect, MLflow and the reports."""
    return redacted(source) if isinstance(source, str) else as_usual(source)


Source = Annotated[
    Text | HubSource | SqlSource, BeforeValidator(_source), WrapSerializer(_without_secrets, when_used="json")
]
Sources = Annotated[list[Source], BeforeValidator(listed), Field(min_length=1)]


class Data(Section):
    source: Sources = Field(description="File, folder, glob, URL, Hub dataset or query, or a list of these.")
    validation_source: Sources | None = Field(None, description="Held-out rows, instead of a share of `source`.")
    columns: Columns | None = Field(None, description="Which column holds what. Detected when left out.")
    encoding: Text | None = Field(None, description="For text files in neither Unicode nor Windows-1252.")
    system_prompt: Text | None = Field(None, description="For conversations that have none of their own.")
    max_length: Count = Field(1024, ge=8, description="Tokens in one example, at most the model's context.")
    max_examples: Count | None = Field(None, description="Keep a stable sample of this many rows of `source`.")
    max_dropped: Number = Field(0.1, ge=0, le=1, description="Share of unusable rows above which the run fails.")
    max_shrink: Number = Field(0.4, ge=0, le=1, description="Share of the champion's rows that may go missing.")
    forbid: Annotated[list[Text], BeforeValidator(listed)] = Field([], description="Drop rows with these strings.")
    vocab_size: Count | None = Field(None, le=2**31, description="Says that the sources are files of ids below it.")
    token_type: Literal["uint16", "uint32"] | None = Field(None, description="Default: the smaller that holds the ids.")
    resolution: Count | None = Field(None, description="Larger pictures are scaled down to about this many squared.")
    min_size: Count | None = Field(None, description="Leave out pictures with a side of fewer pixels.")
    max_size: Count | None = Field(None, description="Leave out pictures with a side of more pixels.")

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except LookupError:
            raise ValueError("unknown encoding") from None
        return name


class Split(Section):
    validation: Number = Field(0.1, gt=0, lt=1, description="Share of groups held out for the gate.")
    group_by: Text | None = Field(
        None, description="Rows with one value in this column stay on one side. Default: the prompt."
    )
    max_groups: Count | None = Field(None, ge=2, description="Cap on the groups that one run chooses to hold out.")


def known_metric(name: str) -> str:
    if name not in METRICS and not re.fullmatch(r".+\.py:\w+", name):
        raise ValueError(f"should be one of {', '.join(METRICS)}, or a scorer as in file.py:function")
    return name


MetricName = Annotated[str, AfterValidator(known_metric)]


class Check(Section):
    metric: MetricName = Field(description="What to measure.")
    min: Number | None = Field(None, description="The lowest value that passes.")
    max: Number | None = Field(None, description="The highest value that passes.")
    max_regression: Number | None = Field(None, ge=0, description="How much worse than champion and base it may be.")
    data: Sources | None = Field(None, description="Rows of its own, instead of the held-out ones.")
    columns: Columns | None = Field(None, description="Which column of its own data holds what.")
    by: Text | None = Field(None, description="Also check the rows of each value in this column.")

    @model_validator(mode="after")
    def _can_pass_and_fail(self) -> Self:
        if self.min is None and self.max is None and self.max_regression is None:
            raise ValueError("a check needs min, max or max_regression")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("min is above max")
        if self.metric in SHARES and any(limit and limit > 1 for limit in (self.min, self.max, self.max_regression)):
            raise ValueError(f"{self.metric} runs from 0 to 1, so write 80% as 0.8")
        if self.columns and not self.data:
            raise ValueError("columns describes the check's own data, and it names none")
        return self


class Gate(Section):
    metric: MetricName = Field("loss", description="What must improve.")
    min_improvement: Number = Field(0.0, description="Margin to clear. Negative accepts 'not worse than'.")
    confidence: Number | None = Field(0.95, ge=0.5, le=0.9999, description="`null` compares the means alone.")
    retention: Number | None = Field(0.05, ge=0, description="Loss it may give up on the champion's held-out rows.")
    likelihood_drop: Number | None = Field(
        None, ge=0, description="How far the chosen answers' loss may rise above the reference's."
    )
    checks: Annotated[list[Check], BeforeValidator(listed)] = Field([], description="What must also hold.")
    max_new_tokens: Count | None = Field(None, description="Cap on an answer. Default: twice the expected, plus 32.")
    approval: Literal["auto", "manual"] = Field("auto", description="`manual` leaves the promotion to a person.")

    def metrics(self) -> list[str]:
        """What is measured on the held-out rows."""
        return list(dict.fromkeys([self.metric, "loss", *(check.metric for check in self.checks if not check.data)]))


class Gc(Section):
    keep: int | None = Field(5, ge=0, description="Unneeded versions whose files stay. `null` keeps all.")


class Settings(Section):
    """What stands under a pipeline's name in pipelines.yaml."""

    method: Text = Field("sft", description="sft, dpo, pretrain or diffusion.")
    model: Model = Model()
    start_from: Text = Field(
        "base", description="`champion` continues its own champion, and a pipeline's name that one's."
    )
    data: Data
    split: Split = Split()
    train: Train = Train()
    gate: Gate = Gate()
    publish: Publish | None = None
    gc: Gc = Gc()
    schedule: Schedule | None = None
    notify: Annotated[Notify | None, BeforeValidator(switch)] = Field(None, description="Send the outcomes to people.")

    @property
    def traits(self) -> Traits:
        return METHODS[self.method]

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

    def chain(self) -> list["Pipeline"]:
        """In the order of their runs, which ends with this one."""
        return [*(self.upstream.chain() if self.upstream else []), self]

    def maker_of_its_model(self) -> "Pipeline | None":
        """The nearest one up its chain whose champion is a whole model."""
        return next((each for each in reversed(self.chain()[:-1]) if each.traits.is_whole), None)

    def standing_on(self, folder: Path) -> Self:
        """With another pipeline's version as its model."""
        return self.model_copy(update={"model": self.model.model_copy(update={"id": str(folder)})})

    def settings(self) -> dict[str, Any]:
        """For the record, and so without other methods' keys or the secrets that a source's URL may hold."""
        own = self.model_dump(mode="json", include=set(Settings.model_fields))
        for section, key in (dotted.split(".") for dotted in self.traits.foreign_keys):
            (own[section] or {}).pop(key, None)
        return own

    def what_shapes_the_weights(self) -> dict[str, Any]:
        """Without the keys that are at their defaults, so that a release can add one and retrain nothing."""
        return self.train.model_dump(exclude=WITHOUT_EFFECT_ON_WEIGHTS, exclude_defaults=True)
