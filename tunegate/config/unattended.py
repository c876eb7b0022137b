"""The settings that say when a pipeline runs, and who hears of it."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal, Self, get_args
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError
from pydantic import BeforeValidator, Field, field_validator, model_validator

from tunegate.config.values import Seconds, Section, Text, Variable, listed, spelt_seconds

News = Literal["promoted", "rejected", "challenger", "rolled_back", "failed", "out_of_scope", "bound_broken"]


class Schedule(Section):
    cron: Text | None = Field(None, description="Minute, hour, day of the month, month and day of the week.")
    interval: Seconds | None = Field(None, description="Seconds, or a duration as in 6h.")
    timezone: Text = Field("UTC", description="An IANA name, as in Europe/Lisbon.")

    @field_validator("cron")
    @classmethod
    def _can_fire(cls, cron: str | None) -> str | None:
        if cron is None:
            return None
        if len(cron.split()) != 5:
            raise ValueError('should have five fields, as in "0 3 * * 1" for Mondays at 3:00')
        try:
            next(CronSim(cron, datetime.now()))
        except (CronSimError, StopIteration) as error:
            raise ValueError(str(error).lower() or "never comes to pass") from None
        return cron

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        if name not in available_timezones():
            raise ValueError("should be an IANA time zone, as in Europe/Lisbon")
        return name

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.cron is None) == (self.interval is None):
            raise ValueError("give either cron or interval")
        return self

    @property
    def anchor(self) -> datetime:
        """The time that an interval counts from. It is fixed, or each restart would move the runs."""
        return datetime(2024, 1, 1, tzinfo=ZoneInfo(self.timezone))

    def after(self, time: datetime) -> datetime:
        """When the next run falls due."""
        if self.interval:
            every = timedelta(seconds=self.interval)
            zone = UTC if every % timedelta(days=1) else self.anchor.tzinfo  # Prefect counts days on the local clock
            anchor = self.anchor.astimezone(zone)
            return anchor + ((time.astimezone(zone) - anchor) // every + 1) * every
        return next(CronSim(str(self.cron), time.astimezone(ZoneInfo(self.timezone))))

    def __str__(self) -> str:
        if self.interval:
            return f"every {spelt_seconds(self.interval)}"
        words = CronSim(str(self.cron), datetime.now()).explain()
        return f"{words[0].lower()}{words[1:]} ({self.timezone})"


class Notify(Section):
    url_env: Variable = Field("TUNEGATE_NOTIFY", description="The environment variable that holds the Apprise URLs.")
    events: Annotated[list[News], BeforeValidator(listed)] = Field([*get_args(News)], description="What is sent.")
