"""The settings that say what a candidate has to show."""

from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    model_validator,
)

from tunegate.config.data import Columns, Sources
from tunegate.config.metrics import SHARES, MetricName
from tunegate.config.servers import JudgeSettings
from tunegate.config.values import Count, Number, Positive, Section, Text, listed, not_boolean, switch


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


class Refresh(Section):
    growth: Positive = Field(0.1, description="By what share the data must have grown since the champion.")
    margin: Positive = Field(0.05, description="How much worse in `gate.metric` it must provably not be.")


class Gate(Section):
    metric: MetricName = Field(
        "loss", description="What must improve. Unless it is set, sets of labels go by `micro_f1`."
    )
    judge: JudgeSettings | None = Field(None, description="The server that compares answers, for the metric `judge`.")
    min_improvement: Number = Field(0.0, description="Margin to clear. Negative accepts 'not worse than'.")
    confidence: Number | None = Field(0.95, ge=0.5, le=0.9999, description="`null` compares the means alone.")
    wait: Annotated[int, BeforeValidator(not_boolean)] = Field(
        6, ge=0, le=50, description="How many undecided versions go on collecting evidence. With 0, none waits."
    )
    refresh: Annotated[Refresh | None, BeforeValidator(switch)] = Field(
        None, description="Once the data has grown, also promote a better mean that is provably not much worse."
    )
    check_new_rows: bool = Field(True, description="Refuse new rows whose answers look broken.")
    retention: Number | None = Field(
        0.05,
        ge=0,
        description="How far the loss a token may rise, or a classifier's accuracy fall, on the champion's own rows.",
    )
    likelihood_drop: Number | None = Field(
        None, ge=0, description="How far the chosen or good answers' loss may rise above the reference's."
    )
    checks: Annotated[list[Check], BeforeValidator(listed)] = Field([], description="What must also hold.")
    max_new_tokens: Count | None = Field(None, description="Cap on an answer. Default: twice the expected, plus 32.")
    approval: Literal["auto", "manual"] = Field("auto", description="`manual` leaves the promotion to a person.")

    def slice_by(self) -> list[str]:
        """The columns that checks slice the held-out rows by."""
        return sorted({check.by for check in self.checks if check.by and not check.data})

    def all_metrics(self) -> list[str]:
        return [self.metric, *(check.metric for check in self.checks)]

    def metrics(self) -> list[str]:
        """The metrics that are measured on the held-out rows."""
        return list(dict.fromkeys([self.metric, "loss", *(check.metric for check in self.checks if not check.data)]))
