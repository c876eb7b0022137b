"""The settings that say where the rows are, how to read them, and which are held out."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    WrapSerializer,
    field_validator,
    model_validator,
)

from tunegate.config.servers import Teacher
from tunegate.config.values import Count, Number, Section, Text, listed
from tunegate.personal_data import Kind
from tunegate.wording import redacted

FIELD = "completion."


class Columns(Section):
    prompt: Text | None = Field(None, description="What the user says.")
    input: Text | None = Field(None, description="Appended to the prompt after a blank line.")
    passage: Text | None = Field(None, description="A text that the prompt asks about. Appended too.")
    options: Text | None = Field(None, description="The options of a multiple-choice question. Appended with letters.")
    completion: Text | Annotated[list[Text], Field(min_length=1)] | None = Field(
        None, description="What the model should answer. A list of columns makes a JSON object of them."
    )
    system: Text | None = Field(None, description="The row's own system prompt.")
    history: Text | None = Field(None, description="Earlier turns, as [prompt, answer] pairs.")
    reasoning: Text | None = Field(None, description="The reasoning that precedes the answer.")
    messages: Text | None = Field(None, description="A whole conversation.")
    tools: Text | None = Field(None, description="The tools that the conversation may call.")
    text: Text | None = Field(None, description="Plain text, trained on from end to end.")
    chosen: Text | None = Field(None, description="The better answer of a pair.")
    rejected: Text | None = Field(None, description="The worse answer of a pair.")
    label: Text | None = Field(None, description="False or 0 marks a bad answer. Only kto trains on such rows.")

    @field_validator("prompt", mode="before")
    @classmethod
    def _is_one_column(cls, value: Any) -> Any:
        if isinstance(value, list):
            raise ValueError("should be one column. Name a second one under input")
        return value

    @model_validator(mode="after")
    def _one_shape(self) -> Self:
        named = set(self.model_dump(exclude_none=True)) - {"label"}
        if self.chosen or self.rejected:
            if not (self.chosen and self.rejected) or named & {"completion", "reasoning", "messages", "text"}:
                raise ValueError("a pair has both chosen and rejected, and its prompt, if any, under prompt")
            if len({self.prompt, self.chosen, self.rejected}) < 3:
                raise ValueError("prompt, chosen and rejected must be different columns")
        elif not (
            named == {"text"}
            or {"messages"} <= named <= {"messages", "system", "tools"}
            or ("prompt" in named and not named & {"messages", "text"})
        ):
            raise ValueError("name either prompt and completion, or messages, or text")
        if self.prompt in listed(self.completion):
            raise ValueError("prompt and completion must be different columns")
        if len(set(listed(self.completion))) < len(listed(self.completion)):
            raise ValueError("completion names a column twice")
        return self

    @property
    def lacks_answer(self) -> bool:
        return bool(self.prompt and not (self.completion or self.chosen))

    def by_part(self) -> dict[str, str]:
        """The column of each part. A field of a JSON answer is the part `completion.NAME`."""
        parts = self.model_dump(exclude_none=True)
        fields = parts.pop("completion") if isinstance(self.completion, list) else []
        return parts | {f"{FIELD}{name}": name for name in fields}

    def __hash__(self) -> int:
        return hash(tuple(self.by_part().items()))


class HubSource(Section):
    hub: Text = Field(description="Id or URL of a dataset on the Hub.")
    subset: Text | None = Field(None, description="The dataset's subset, if it has several.")
    split: Text | None = Field(None, description="The split to read. Default: train.")
    revision: Text | None = Field(None, description="Branch, tag or commit.")


class SqlSource(Section):
    sql: Text = Field(description="A query that returns the rows.")
    url_env: Text = Field("DATABASE_URL", description="The environment variable that holds the SQLAlchemy URL.")


class FeedbackSource(Section):
    feedback: bool = Field(
        description="Whether the endpoint's corrections, and for `kto` its scores, are trained on. Default: if logged."
    )


class TrafficSource(Section):
    traffic: bool = Field(description="Whether the logged answers of `endpoint.fallback` are trained on.")


FEEDBACK, TRAFFIC = FeedbackSource(feedback=True), TrafficSource(traffic=True)
_FORMS: dict[str, type[Section]] = {"sql": SqlSource, "feedback": FeedbackSource, "traffic": TrafficSource}


def kinds_to_redact(value: Any) -> Any:
    """`true` stands for all kinds."""
    return {"true": list(get_args(Kind)), "false": []}.get(str(value).lower(), listed(value))


def _source(value: Any) -> Any:
    """Validate a long form by its own model, so that an error names one key and not every alternative."""
    if isinstance(value, dict):
        return next((form for key, form in _FORMS.items() if key in value), HubSource).model_validate(value)
    return str(value) if isinstance(value, Path) else value


def _without_secrets(source: Any, as_usual: Callable[[Any], Any]) -> Any:
    """JSON is what reaches Prefect, MLflow and the reports."""
    return redacted(source) if isinstance(source, str) else as_usual(source)


Source = Annotated[
    Text | HubSource | SqlSource | FeedbackSource | TrafficSource,
    BeforeValidator(_source),
    WrapSerializer(_without_secrets, when_used="json"),
]
Sources = Annotated[list[Source], BeforeValidator(listed), Field(min_length=1)]


warnings.filterwarnings("ignore", 'Field name "schema"')  # it hides a deprecated method of pydantic's


class Data(Section):
    source: Sources = Field(description="File, folder, glob, URL, Hub dataset, query, feedback or traffic, or a list.")
    validation_source: Sources | None = Field(None, description="Held-out rows, instead of a share of `source`.")
    columns: Columns | None = Field(None, description="The column or JMESPath of each part. Detected when left out.")
    ignore: Annotated[list[Text], BeforeValidator(listed)] = Field(
        [], description="Columns that have no bearing on the rows."
    )
    where: Text | None = Field(None, description="A JMESPath condition. Other rows are left out, and counted.")
    rename: dict[Text, Text] = Field({}, description="New names for labels, or for the keys of JSON answers.")
    encoding: Text | None = Field(None, description="Of text files. Default: Unicode or Windows-1252, as detected.")
    system_prompt: Text | None = Field(None, description="For conversations that have none of their own.")
    answers: Literal["auto", "labels", "label_sets", "json", "text"] = Field(
        "auto", description="What an answer is. `auto` goes by the rows."
    )
    schema: Path | None = Field(  # type: ignore[assignment]
        None, description="A JSON Schema file that JSON answers are held to. Default: inferred from the rows."
    )
    teacher: Teacher | None = Field(None, description="A server that answers the rows of `source` that have no answer.")
    max_length: Count | None = Field(
        None, ge=8, description="Tokens in one example. Default: all that fit the model's context and the memory."
    )
    max_examples: Count | None = Field(None, description="Keep a stable sample of this many rows of `source`.")
    max_dropped: Number = Field(0.1, ge=0, le=1, description="Share of unusable rows above which the run fails.")
    max_shrink: Number = Field(0.4, ge=0, le=1, description="Share of the champion's rows that may go missing.")
    forbid: Annotated[list[Text], BeforeValidator(listed)] = Field([], description="Drop rows with these strings.")
    exclude: Path | None = Field(None, description="A file that lists what to erase: rows with it are kept nowhere.")
    redact: Annotated[list[Kind], BeforeValidator(kinds_to_redact)] = Field(
        [], description="Personal data to mask: `true`, or some of email, phone, card and iban."
    )
    vocab_size: Count | None = Field(None, le=2**31, description="Says that the sources are files of ids below it.")
    token_type: Literal["uint16", "uint32"] | None = Field(None, description="Default: the smaller that holds the ids.")
    resolution: Count | None = Field(None, description="Larger pictures are scaled down to about this many squared.")
    min_size: Count | None = Field(None, description="Leave out pictures with a side of fewer pixels.")
    max_size: Count | None = Field(None, description="Leave out pictures with a side of more pixels.")

    @model_validator(mode="after")
    def _schema_is_for_json(self) -> Self:
        if self.schema and self.answers not in ("auto", "json"):
            raise ValueError(f"schema is for JSON answers, and answers is {self.answers}")
        return self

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
