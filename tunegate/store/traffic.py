"""The endpoint's requests and answers, and the feedback on them, in SQLite or PostgreSQL."""

import json
import math
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import sqlalchemy as sa
from pydantic import BaseModel

from tunegate.config.data import Data
from tunegate.config.endpoint import TRAFFIC_URL, Log
from tunegate.config.schema import Pipeline
from tunegate.errors import InputError, brief
from tunegate.personal_data import Masks
from tunegate.store.endpoint import Learnt, log_settings, remember_log_settings
from tunegate.store.exchanges import COLUMN, HAS_TEXT, REQUESTS, Exchange, Route
from tunegate.store.files import compact_sqlite, require_sound_sqlite
from tunegate.store.home import Home
from tunegate.store.tables import chunks

_ID = re.compile(r"[\w-]{1,64}", re.ASCII)
_TEXTS = ("user", "chat", "answer", "tried_answer", "correction")
_MOST_TRIALS = 50_000
_IS_USABLE = COLUMN.fallback.is_not(None) & COLUMN.problem.is_(None)


class Trial(NamedTuple):
    """A sampled request that a version has answered beside the fallback."""

    at: float
    confidence: float | None
    out_of_scope: bool | None
    differs: bool | None
    threshold: float


class Flow(NamedTuple):
    """The requests of a span of time that took one way."""

    is_local: bool
    route: Route | None
    call: int | None
    requests: int
    seconds: float
    """Their sum."""
    priced: int
    """How many of them have token counts, whose sums follow."""
    prompt_tokens: int
    answer_tokens: int


class Usage(BaseModel):
    """The requests of a span of time."""

    requests: int
    confidence: float | None
    corrected: int
    scored: int
    score: float | None


class Traffic:
    """One pipeline's part of the log. A write is on the disk when its call returns."""

    def __init__(self, engine: sa.Engine, home: Home, data: Data) -> None:
        self._engine = engine
        self._redact, self._system_prompt = data.redact, data.system_prompt
        self._home = home
        self.own = COLUMN.pipeline == home.name
        self._file = Path(str(engine.url.database)) if engine.name == "sqlite" else None
        self._create()
        self._begun = self._when_begun()

    @property
    def was_deleted(self) -> bool:
        """Whether the SQLite file has gone missing since this was opened, and any process has begun it anew."""
        return self._when_begun() != self._begun

    @classmethod
    def of(cls, pipeline: Pipeline) -> Self:
        home = Home.of(pipeline)
        variable = (log_settings(pipeline) or Log()).url_env
        if not (url := os.environ.get(variable)) and variable != TRAFFIC_URL:
            problem = f"endpoint.log: set the environment variable {variable} to the database's URL."
            if not pipeline.endpoint.log:
                problem += (
                    "\nThe log is off, but its requests still expire there, and its corrections are trained on. "
                    f"If that database is gone, delete {home.log_settings}"
                )
            raise InputError(problem)
        try:
            address = sa.make_url(url) if url else sa.URL.create("sqlite", database=str(home.traffic))
            engine = _engine(address.set(password=os.environ.get("TUNEGATE_TRAFFIC_PASSWORD")) if url else address)
        except ImportError as error:
            raise InputError(f"{variable}: {brief(error)}. Install tunegate with its extra `postgres`.") from None
        except (sa.exc.ArgumentError, ValueError):  # their messages can quote the password
            raise InputError(f"{variable} is not a database's URL, such as postgresql://user@host/database.") from None
        return cls(engine, home, pipeline.data)

    @staticmethod
    def is_kept(pipeline: Pipeline) -> bool:
        """Whether there is a log, even if it has been switched off since."""
        return bool(log_settings(pipeline) or os.environ.get(TRAFFIC_URL) or Home.of(pipeline).traffic.exists())

    def record(self, *exchanges: Exchange) -> None:
        """Insert the exchanges that are not in the log yet.

        Recording an exchange again changes nothing, so a write whose outcome is unknown can be repeated.
        """
        rows = {each.id: self._row(each) | {"pipeline": self._home.name} for each in exchanges}
        with self.transaction() as connection:
            for id_ in connection.scalars(sa.select(COLUMN.id).where(COLUMN.id.in_(rows))).all():
                del rows[id_]
            if rows:
                connection.execute(REQUESTS.insert(), list(rows.values()))

    def has(self, id_: str) -> bool:
        return bool(self.find([id_]))

    def find(self, ids: Iterable[str]) -> list[Exchange]:
        """In the order of the ids. The pipeline is compared here, or SQLite would scan its index of that."""
        wanted = [id_ for id_ in ids if _ID.fullmatch(id_)]
        with self.transaction() as connection:
            rows = connection.execute(sa.select(REQUESTS).where(COLUMN.id.in_(wanted), HAS_TEXT)).all()
        found = {row.id: Exchange.model_validate(row._asdict()) for row in rows if row.pipeline == self._home.name}
        return [found[id_] for id_ in wanted if id_ in found]

    def add_feedback(
        self, feedback: Mapping[str, tuple[str | None, float | None]], together_at: float | None = None
    ) -> list[str]:
        """Record a correction, a score or both for each id, over earlier ones. Returns the ids that are unknown.

        Each correction is later than the one before it, unless they are given `together_at` one time.
        Raises an InputError, and records nothing, if a correction has personal data that cannot be masked.
        """
        unknown, now = [], time.time()
        with self.transaction() as connection:
            for place, (id_, (correction, score)) in enumerate(feedback.items()):
                values: dict[str, Any] = {}
                if correction is not None:
                    if self._redact and _ID.fullmatch(id_):
                        chat = connection.scalar(sa.select(COLUMN.chat).where(COLUMN.id == id_)) or {"messages": []}
                        asked = [each for each in chat["messages"] if each["role"] != "system"]
                        correction = Masks.of_correction(self._redact, asked, correction).mask(correction)
                    values |= {"correction": correction, "corrected_at": together_at or now + place * 1e-6}
                if score is not None:  # its first time stays, which is its place in the canary's test
                    values |= {"score": score, "scored_at": sa.func.coalesce(COLUMN.scored_at, now)}
                update = REQUESTS.update().where(self.own, HAS_TEXT, COLUMN.id == id_).values(values)
                if not (_ID.fullmatch(id_) and connection.execute(update).rowcount):
                    unknown.append(id_)
        if any(correction is not None for correction, _ in feedback.values()):
            self._note_corrections()
        return unknown

    def withdraw_corrections(self, given_at: float) -> int:
        """Take back those that were recorded together at this time, and return their number."""
        update = (
            REQUESTS.update()
            .where(self.own, COLUMN.corrected_at == given_at)
            .values(correction=None, corrected_at=None)
        )
        with self.transaction() as connection:
            count = connection.execute(update).rowcount
        self._note_corrections()
        return count

    def state_of_corrections(self) -> tuple[int, float | None]:
        """It changes whenever they do."""
        query = sa.select(sa.func.count(), sa.func.max(COLUMN.corrected_at)).where(
            self.own, COLUMN.corrected_at.is_not(None)
        )
        with self.transaction() as connection:
            count, latest = connection.execute(query).one()
        return count, latest

    def corrected(self) -> list[Exchange]:
        """The requests that have a correction, in the order of those. Of one conversation, only the last."""
        query = sa.select(REQUESTS).where(COLUMN.corrected_at.is_not(None)).order_by(COLUMN.corrected_at.desc())
        latest: dict[int, Exchange] = {}
        for each in self.select(query):
            latest.setdefault(each.conversation, each)
        return list(reversed(latest.values()))

    def scored(self) -> Iterator[Exchange]:
        """The requests that have a score and no correction."""
        return self.select(sa.select(REQUESTS).where(COLUMN.scored_at.is_not(None), COLUMN.corrected_at.is_(None)))

    def usage(self, start: float, end: float) -> Usage:
        count, mean = sa.func.count, sa.func.avg
        figures = (
            count(),
            mean(COLUMN.confidence),
            count(COLUMN.corrected_at),
            count(COLUMN.score),
            mean(COLUMN.score),
        )
        with self.transaction() as connection:
            wanted = self.own, COLUMN.at >= start, COLUMN.at < end, COLUMN.route.is_distinct_from("audited")
            row = connection.execute(sa.select(*figures).where(*wanted)).one()
        return Usage(**dict(zip(Usage.model_fields, row, strict=True)))

    def flows(self, start: float) -> list[Flow]:
        """The requests since a time that had a fallback."""
        ways = COLUMN.fallback, COLUMN.route, COLUMN.call
        seconds, prompts, answers = (
            sa.func.coalesce(sa.func.sum(COLUMN[name]), 0) for name in ("seconds", "prompt_tokens", "answer_tokens")
        )
        figures = sa.func.count(), seconds, sa.func.count(COLUMN.prompt_tokens), prompts, answers
        query = sa.select(*ways, *figures).where(self.own, COLUMN.at >= start, COLUMN.call.is_not(None))
        with self.transaction() as connection:
            rows = connection.execute(query.group_by(*ways))
            return [Flow(row[0] is None, *row[1:6], int(row[6]), int(row[7])) for row in rows]

    def commonest_calls(self, most: int) -> dict[int, int]:
        """The number of the fallback's usable answers, by the kind of call, commonest first."""
        count = sa.func.count()
        query = sa.select(COLUMN.call, count).where(self.own, HAS_TEXT, _IS_USABLE).group_by(COLUMN.call)
        with self.transaction() as connection:
            return dict(connection.execute(query.order_by(count.desc(), COLUMN.call).limit(most)).all())

    def passed_on(
        self, most: int, calls: Collection[int] | None, *, until: float = math.inf, only_usable: bool = False
    ) -> Iterator[Exchange]:
        """The latest requests that the fallback has answered, newest first. Without `calls`, those of any call."""
        wanted = [COLUMN.fallback.is_not(None), COLUMN.at <= until]
        wanted += [COLUMN.call.in_(calls)] if calls else []
        wanted += [_IS_USABLE] if only_usable else []
        return self.select(sa.select(REQUESTS).where(*wanted).order_by(COLUMN.at.desc(), COLUMN.id).limit(most))

    def sample(self, most: int, fallback: str, calls: Collection[int]) -> list[Exchange]:
        """The latest sampled requests of these calls that this model has answered, oldest first."""
        query = sa.select(REQUESTS).where(COLUMN.sampled_at.is_not(None), COLUMN.fallback == fallback)
        query = query.where(COLUMN.call.in_(calls)).order_by(COLUMN.sampled_at.desc(), COLUMN.id).limit(most)
        return list(self.select(query))[::-1]

    def trials(self, version: int, calls: Collection[int], since: float) -> list[Trial]:
        """The latest sampled requests of these calls that a version has answered under its proof, oldest first."""
        query = sa.select(*(COLUMN[name] for name in Trial._fields)).where(self.own, COLUMN.sampled_at >= since)
        query = query.where(COLUMN.tried == version, COLUMN.call.in_(calls), COLUMN.threshold.is_not(None))
        with self.transaction() as connection:
            rows = connection.execute(query.order_by(COLUMN.sampled_at.desc()).limit(_MOST_TRIALS))
            return [Trial(*row) for row in rows][::-1]

    def canary_scores(self, champion: int, canary: int) -> list[tuple[bool, float, float]]:
        """For each score, oldest first: whether the canary answered, the chance of that, and the score.

        All requests of one user go to one version, so they are not independent, and only the first score counts.
        """
        query = sa.select(COLUMN.drawn_for, COLUMN.version, COLUMN.canary_share, COLUMN.score).where(
            self.own, COLUMN.scored_at.is_not(None), COLUMN.champion == champion, COLUMN.canary == canary
        )
        firsts: dict[int, tuple[bool, float, float]] = {}
        with self.transaction() as connection:
            for user, version, share, score in connection.execute(query.order_by(COLUMN.scored_at)):
                firsts.setdefault(user, (version == canary, share, score))
        return list(firsts.values())

    def expire(self, seconds: float, *, keeps_scored: bool = False, learnt: Learnt | None = None) -> None:
        """Delete the requests that are older than `seconds`.

        Corrections stay, since they are training data, as scored answers are for some methods. So do the fallback's
        answers that are `learnt`, and the sample of their calls. A canary's scores and the watch's trials stay without
        their text: a test that forgot its past would start afresh again and again.
        """
        old = [self.own, HAS_TEXT, COLUMN.at < time.time() - seconds, COLUMN.corrected_at.is_(None)]
        if keeps_scored:
            old.append(COLUMN.scored_at.is_(None))
        if learnt:
            is_read = [_IS_USABLE | COLUMN.sampled_at.is_not(None), COLUMN.at >= learnt.since]
            old.append(~sa.and_(*is_read, sa.true() if learnt.calls is None else COLUMN.call.in_(learnt.calls)))
        is_scored = COLUMN.canary.is_not(None) & COLUMN.scored_at.is_not(None)
        is_evidence = is_scored | (COLUMN.sampled_at.is_not(None) & COLUMN.threshold.is_not(None))
        with self.transaction() as connection:
            connection.execute(REQUESTS.update().where(*old, is_evidence).values(dict.fromkeys(_TEXTS)))
            connection.execute(REQUESTS.delete().where(*old))

    def mask_all(self) -> None:
        """Apply `data.redact` to the requests that were logged without it, as by an endpoint that has not restarted."""
        kinds, has_changed = " ".join(sorted(self._redact)), False
        due = sa.select(REQUESTS.c.id).where(self.own, HAS_TEXT, COLUMN.masked.is_distinct_from(kinds))
        with self.transaction() as connection:
            ids = connection.scalars(due).all() if kinds else []
        for some in chunks(ids, 200):
            exchanges = self.find(some)
            with self.transaction() as connection:
                for each in exchanges:
                    before, now = json.loads(each.as_json()), self._row(each)
                    changed = {name: now[name] for name in _TEXTS if now[name] != before[name]}
                    connection.execute(
                        REQUESTS.update()
                        .where(COLUMN.id == each.id)
                        .values(**changed, conversation=now["conversation"], masked=kinds)
                    )
                    has_changed |= bool(changed)
        if has_changed and self._file:
            compact_sqlite(self._file)

    def requests(self) -> Iterator[Exchange]:
        return self.select(sa.select(REQUESTS))

    def fixes(self) -> Iterator[Exchange]:
        """The rows of the data that a person has reviewed as suspects."""
        return self.select(sa.select(REQUESTS).where(COLUMN.route == "audited"))

    def erase(self, ids: list[str]) -> None:
        with self.transaction() as connection:
            for some in chunks(ids):
                connection.execute(REQUESTS.delete().where(COLUMN.id.in_(some)))
        if ids and self._file:
            compact_sqlite(self._file)
        self._note_corrections()

    def _note_corrections(self) -> None:
        """Tell an endpoint on this machine, which would otherwise take a moment to notice."""
        with suppress(OSError):
            self._home.corrected.parent.mkdir(exist_ok=True)
            self._home.corrected.write_text(str(time.time_ns()))

    def _row(self, exchange: Exchange) -> dict[str, Any]:
        own = exchange.masked(self._redact, self._system_prompt) if self._redact else exchange
        return dict(json.loads(own.as_json()), conversation=own.conversation, masked=" ".join(sorted(self._redact)))

    def transaction(self) -> AbstractContextManager[sa.Connection]:
        if self._file and not self._file.exists():
            self._create()
        return self._engine.begin()

    def _when_begun(self) -> int | None:
        mark = self._file and self._file.with_suffix(".begun")
        return mark.stat().st_mtime_ns if mark and mark.exists() else None

    def _create(self) -> None:
        with self._home.lock("traffic"):
            if self._file:
                self._file.parent.mkdir(exist_ok=True)
                if not self._file.exists():
                    self._file.with_suffix(".begun").touch()
                require_sound_sqlite(self._file, "Restore it from a backup. Deleting it loses all the corrections.")
            REQUESTS.create(self._engine, checkfirst=True)
            self._add_missing_columns()

    def _add_missing_columns(self) -> None:
        present = {each["name"] for each in sa.inspect(self._engine).get_columns(REQUESTS.name)}
        with self._engine.begin() as connection:
            for column in (each for each in COLUMN if each.name not in present):
                definition = sa.schema.CreateColumn(column).compile(connection)
                connection.exec_driver_sql(f"ALTER TABLE {REQUESTS.name} ADD COLUMN {definition}")
            for index in REQUESTS.indexes:
                index.create(connection, checkfirst=True)

    def select(self, query: sa.Select[Any]) -> Iterator[Exchange]:
        with self.transaction() as connection:
            for row in connection.execution_options(yield_per=1000).execute(query.where(self.own, HAS_TEXT)):
                yield Exchange.model_validate(row._asdict())


def expire_requests(pipeline: Pipeline, learnt: Learnt | None = None) -> None:
    """Apply the retention that the requests were stored under, also if the log has been switched off since.

    Only a run knows which of the fallback's answers are `learnt`. Without that, all that may be are kept.
    """
    remember_log_settings(pipeline)
    if Traffic.is_kept(pipeline):
        retention = (log_settings(pipeline) or Log()).retention
        kept = (learnt or Learnt()) if pipeline.keeps_traffic else None
        Traffic.of(pipeline).expire(retention, keeps_scored=pipeline.keeps_scores, learnt=kept)


def mask_logged_requests(pipeline: Pipeline) -> None:
    if pipeline.data.redact and Traffic.is_kept(pipeline):
        Traffic.of(pipeline).mask_all()


@cache
def _engine(url: sa.URL) -> sa.Engine:
    create = partial(sa.create_engine, url, hide_parameters=True)  # or an error in a log would quote a request
    if url.get_backend_name() != "sqlite":
        return create(pool_pre_ping=True, connect_args={"connect_timeout": 5})
    # A connection that was kept open would go on writing to a file that has been deleted.
    engine = create(poolclass=sa.NullPool, connect_args={"timeout": 30})

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, record: object) -> None:
        connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA secure_delete=ON")

    return engine
