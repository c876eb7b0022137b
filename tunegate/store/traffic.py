"""The endpoint's requests and answers, and the feedback on them, in SQLite or PostgreSQL."""

import json
import math
import os
import re
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import sqlalchemy as sa
from pydantic import BaseModel

from tunegate.config.data import Data
from tunegate.config.endpoint import TRAFFIC_URL, Log
from tunegate.config.schema import Pipeline
from tunegate.errors import InputError, brief
from tunegate.personal_data import Kind, Masks, pseudonym
from tunegate.store.endpoint import Learnt, log_settings, remember_log_settings
from tunegate.store.files import compact_sqlite, require_sound_sqlite
from tunegate.store.home import Home
from tunegate.store.tables import chunks

_ID = re.compile(r"[\w-]{1,64}", re.ASCII)
_JSON = sa.JSON(none_as_null=True)
_REQUESTS = sa.Table(
    "tunegate_requests_1",  # the number is the format's
    sa.MetaData(),
    sa.Column("id", sa.String(64), primary_key=True),
    sa.Column("pipeline", sa.String(64), nullable=False),
    sa.Column("at", sa.Double, nullable=False),
    sa.Column("version", sa.Integer, nullable=False),
    sa.Column("user", _JSON),  # PostgreSQL's text cannot hold every character
    sa.Column("chat", _JSON),
    sa.Column("answer", _JSON),
    sa.Column("confidence", sa.Double),
    sa.Column("champion", sa.Integer),
    sa.Column("canary", sa.Integer),
    sa.Column("canary_share", sa.Double),
    sa.Column("drawn_for", sa.BigInteger),
    sa.Column("correction", _JSON),
    sa.Column("corrected_at", sa.Double),
    sa.Column("score", sa.Double),
    sa.Column("scored_at", sa.Double),
    # Release 0.2.0 has none of the following. They are added to its table when that is opened.
    sa.Column("seconds", sa.Double),
    sa.Column("prompt_tokens", sa.BigInteger),
    sa.Column("answer_tokens", sa.BigInteger),
    sa.Column("out_of_scope", sa.Boolean),
    sa.Column("call", sa.BigInteger),
    sa.Column("fallback", sa.Text),
    sa.Column("route", sa.String(16)),
    sa.Column("problem", sa.String(16)),
    sa.Column("sampled_at", sa.Double),
    sa.Column("tried", sa.Integer),
    sa.Column("tried_answer", _JSON),
    sa.Column("differs", sa.Boolean),
    sa.Column("threshold", sa.Double),
    sa.Column("masked", sa.String(64)),  # the kinds of personal data that its texts are masked for
    *(
        sa.Index(f"tunegate_requests_1_{name}", "pipeline", name)
        for name in ("at", "corrected_at", "scored_at", "sampled_at")
    ),
)
_COLUMN = _REQUESTS.c
_HAS_TEXT = _COLUMN.chat.is_not(None)
_IS_USABLE = _COLUMN.fallback.is_not(None) & _COLUMN.problem.is_(None)
_TEXTS = ("user", "chat", "answer", "tried_answer", "correction")
_MOST_TRIALS = 50_000
FALLBACK = 0
"""The version of a request that the fallback has answered."""
Route = Literal[
    "sampled", "asked", "unproven", "broken", "other_call", "unreadable", "out_of_scope", "unsure", "outage"
]
"""Why a request went to the fallback, or for `outage`, why the champion answered in its place."""
Problem = Literal["cut_off", "empty", "refused", "unreadable"]


class Exchange(BaseModel):
    """One request with its answer. Times are Unix seconds."""

    id: str
    at: float
    version: int
    user: str | None = None
    chat: dict[str, Any]
    """The messages and the tools as they were answered, in the form of a record.

    `set_aside` has the request's own system prompt, if the model did not get it. `options` has the schema or the forced
    call that the fallback was given, and `pseudonyms` the hashes of masked e-mail addresses.
    """
    answer: dict[str, Any]
    confidence: float | None = None
    """Calibrated for a label. For free text, the mean probability of a token, which serves only to rank answers."""
    champion: int | None = None
    canary: int | None = None
    """If the request could have gone to a canary: that version, and in `champion` the other."""
    canary_share: float | None = None
    drawn_for: int | None = None
    """The hash that decided between them, which is the same for all requests of a user."""
    correction: str | None = None
    score: float | None = None
    seconds: float | None = None
    prompt_tokens: int | None = None
    answer_tokens: int | None = None
    out_of_scope: bool | None = None
    call: int | None = None
    """The key of its kind of call, if the pipeline has a fallback."""
    fallback: str | None = None
    """The fallback's model, if that has answered."""
    route: Route | None = None
    problem: Problem | None = None
    """Why the fallback's answer cannot be learnt from."""
    sampled_at: float | None = None
    """The same as `at`, if the request is in the random sample."""
    tried: int | None = None
    """The version that has answered too, unknown to the client. `confidence` and `out_of_scope` are then its own."""
    tried_answer: str | None = None
    differs: bool | None = None
    threshold: float | None = None
    """That version's proven threshold at the time, if the proof was in force."""

    def as_json(self) -> bytes:
        """Without Infinity, which PostgreSQL would refuse, and without half a character, which any database would."""
        values = json.loads(json.dumps(self.model_dump()), parse_constant=lambda name: None)
        return json.dumps(values, ensure_ascii=False).encode(errors="replace")

    def masked(self, kinds: Collection[Kind], kept: str | None) -> Self:
        """Without personal data. Personal data in `user` gives way to a hash, by which it can still be erased."""
        masks = Masks.of(kinds, [*self.chat["messages"], self.answer], kept)
        texts = {name: masks.mask(getattr(self, name)) for name in ("answer", "tried_answer", "correction")}
        chat = self.chat | {
            name: masks.mask(self.chat[name]) for name in ("messages", "set_aside") if name in self.chat
        }
        if pseudonyms := [*self.chat.get("pseudonyms", ()), *masks.pseudonyms()]:
            chat["pseudonyms"] = pseudonyms
        user = self.user if masks.mask(self.user) == self.user else pseudonym(str(self.user))
        return self.model_copy(update=texts | {"chat": chat, "user": user})

    def texts(self) -> list[Any]:
        """The values in which `data.exclude` is searched for. The tools' definitions are nobody's text."""
        answers = self.answer, self.tried_answer, self.correction
        return [self.id, self.user, self.chat.get("set_aside"), self.chat["messages"], *answers]

    @property
    def conversation(self) -> str:
        """The same for all requests that the model was given alike."""
        return json.dumps([self.chat["messages"], self.chat.get("tools")])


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
        self._own = _COLUMN.pipeline == home.name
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
        with self._transaction() as connection:
            for id_ in connection.scalars(sa.select(_COLUMN.id).where(_COLUMN.id.in_(rows))).all():
                del rows[id_]
            if rows:
                connection.execute(_REQUESTS.insert(), list(rows.values()))

    def has(self, id_: str) -> bool:
        return bool(_ID.fullmatch(id_) and list(self._select(sa.select(_REQUESTS).where(_COLUMN.id == id_))))

    def add_feedback(self, feedback: Mapping[str, tuple[str | None, float | None]]) -> list[str]:
        """Record a correction, a score or both for each id, over earlier ones. Returns the ids that are unknown.

        Raises an InputError, and records nothing, if a correction has personal data that cannot be masked.
        """
        unknown = []
        with self._transaction() as connection:
            for id_, (correction, score) in feedback.items():
                values: dict[str, Any] = {}
                if correction is not None:
                    if self._redact and _ID.fullmatch(id_):
                        chat = connection.scalar(sa.select(_COLUMN.chat).where(_COLUMN.id == id_)) or {"messages": []}
                        asked = [each for each in chat["messages"] if each["role"] != "system"]
                        correction = Masks.of_correction(self._redact, asked, correction).mask(correction)
                    values |= {"correction": correction, "corrected_at": time.time()}
                if score is not None:  # its first time stays, which is its place in the canary's test
                    values |= {"score": score, "scored_at": sa.func.coalesce(_COLUMN.scored_at, time.time())}
                update = _REQUESTS.update().where(self._own, _HAS_TEXT, _COLUMN.id == id_).values(values)
                if not (_ID.fullmatch(id_) and connection.execute(update).rowcount):
                    unknown.append(id_)
        return unknown

    def corrected(self) -> list[Exchange]:
        """The requests that have a correction, in the order of those. Of one conversation, only the last."""
        query = sa.select(_REQUESTS).where(_COLUMN.corrected_at.is_not(None)).order_by(_COLUMN.corrected_at.desc())
        latest: dict[str, Exchange] = {}
        for each in self._select(query):
            latest.setdefault(each.conversation, each)
        return list(reversed(latest.values()))

    def scored(self) -> Iterator[Exchange]:
        """The requests that have a score and no correction."""
        return self._select(sa.select(_REQUESTS).where(_COLUMN.scored_at.is_not(None), _COLUMN.corrected_at.is_(None)))

    def usage(self, start: float, end: float) -> Usage:
        count, mean = sa.func.count, sa.func.avg
        figures = (
            count(),
            mean(_COLUMN.confidence),
            count(_COLUMN.corrected_at),
            count(_COLUMN.score),
            mean(_COLUMN.score),
        )
        with self._transaction() as connection:
            row = connection.execute(sa.select(*figures).where(self._own, _COLUMN.at >= start, _COLUMN.at < end)).one()
        return Usage(**dict(zip(Usage.model_fields, row, strict=True)))

    def flows(self, start: float) -> list[Flow]:
        """The requests since a time that had a fallback."""
        ways = _COLUMN.version != FALLBACK, _COLUMN.route, _COLUMN.call
        seconds, prompts, answers = (
            sa.func.coalesce(sa.func.sum(_COLUMN[name]), 0) for name in ("seconds", "prompt_tokens", "answer_tokens")
        )
        figures = sa.func.count(), seconds, sa.func.count(_COLUMN.prompt_tokens), prompts, answers
        query = sa.select(*ways, *figures).where(self._own, _COLUMN.at >= start, _COLUMN.call.is_not(None))
        with self._transaction() as connection:
            rows = connection.execute(query.group_by(_COLUMN.version, _COLUMN.route, _COLUMN.call))
            return [Flow(*row[:6], int(row[6]), int(row[7])) for row in rows]

    def commonest_calls(self, most: int) -> dict[int, int]:
        """The number of the fallback's usable answers, by the kind of call, commonest first."""
        count = sa.func.count()
        query = sa.select(_COLUMN.call, count).where(self._own, _HAS_TEXT, _IS_USABLE).group_by(_COLUMN.call)
        with self._transaction() as connection:
            return dict(connection.execute(query.order_by(count.desc(), _COLUMN.call).limit(most)).all())

    def passed_on(
        self, most: int, calls: Collection[int] | None, *, until: float = math.inf, only_usable: bool = False
    ) -> Iterator[Exchange]:
        """The latest requests that the fallback has answered, newest first. Without `calls`, those of any call."""
        wanted = [_COLUMN.version == FALLBACK, _COLUMN.at <= until]
        wanted += [_COLUMN.call.in_(calls)] if calls else []
        wanted += [_IS_USABLE] if only_usable else []
        return self._select(sa.select(_REQUESTS).where(*wanted).order_by(_COLUMN.at.desc(), _COLUMN.id).limit(most))

    def sample(self, most: int, fallback: str, calls: Collection[int]) -> list[Exchange]:
        """The latest sampled requests of these calls that this model has answered, oldest first."""
        query = sa.select(_REQUESTS).where(_COLUMN.sampled_at.is_not(None), _COLUMN.fallback == fallback)
        query = query.where(_COLUMN.call.in_(calls)).order_by(_COLUMN.sampled_at.desc(), _COLUMN.id).limit(most)
        return list(self._select(query))[::-1]

    def trials(self, version: int, calls: Collection[int], since: float) -> list[Trial]:
        """The latest sampled requests of these calls that a version has answered under its proof, oldest first."""
        query = sa.select(*(_COLUMN[name] for name in Trial._fields)).where(self._own, _COLUMN.sampled_at >= since)
        query = query.where(_COLUMN.tried == version, _COLUMN.call.in_(calls), _COLUMN.threshold.is_not(None))
        with self._transaction() as connection:
            rows = connection.execute(query.order_by(_COLUMN.sampled_at.desc()).limit(_MOST_TRIALS))
            return [Trial(*row) for row in rows][::-1]

    def least_confident(self) -> Iterator[Exchange]:
        """The requests that have no correction, least confident first."""
        query = sa.select(_REQUESTS).where(_COLUMN.corrected_at.is_(None))
        return self._select(query.order_by(_COLUMN.confidence.nulls_last(), _COLUMN.at.desc()))

    def canary_scores(self, champion: int, canary: int) -> list[tuple[bool, float, float]]:
        """For each score, oldest first: whether the canary answered, the chance of that, and the score.

        All requests of one user go to one version, so they are not independent, and only the first score counts.
        """
        query = sa.select(_COLUMN.drawn_for, _COLUMN.version, _COLUMN.canary_share, _COLUMN.score).where(
            self._own, _COLUMN.scored_at.is_not(None), _COLUMN.champion == champion, _COLUMN.canary == canary
        )
        firsts: dict[int, tuple[bool, float, float]] = {}
        with self._transaction() as connection:
            for user, version, share, score in connection.execute(query.order_by(_COLUMN.scored_at)):
                firsts.setdefault(user, (version == canary, share, score))
        return list(firsts.values())

    def expire(self, seconds: float, *, keeps_scored: bool = False, learnt: Learnt | None = None) -> None:
        """Delete the requests that are older than `seconds`.

        Corrections stay, since they are training data, as scored answers are for some methods. So do the fallback's
        answers that are `learnt`, and the sample of their calls. A canary's scores and the watch's trials stay without
        their text: a test that forgot its past would start afresh again and again.
        """
        old = [self._own, _HAS_TEXT, _COLUMN.at < time.time() - seconds, _COLUMN.corrected_at.is_(None)]
        if keeps_scored:
            old.append(_COLUMN.scored_at.is_(None))
        if learnt:
            is_read = [_IS_USABLE | _COLUMN.sampled_at.is_not(None), _COLUMN.at >= learnt.since]
            old.append(~sa.and_(*is_read, sa.true() if learnt.calls is None else _COLUMN.call.in_(learnt.calls)))
        is_scored = _COLUMN.canary.is_not(None) & _COLUMN.scored_at.is_not(None)
        is_evidence = is_scored | (_COLUMN.sampled_at.is_not(None) & _COLUMN.threshold.is_not(None))
        with self._transaction() as connection:
            connection.execute(_REQUESTS.update().where(*old, is_evidence).values(dict.fromkeys(_TEXTS)))
            connection.execute(_REQUESTS.delete().where(*old))

    def mask_all(self) -> None:
        """Apply `data.redact` to the requests that were logged without it, as by an endpoint that has not restarted."""
        kinds, has_changed = " ".join(sorted(self._redact)), False
        due = sa.select(_REQUESTS.c.id).where(self._own, _HAS_TEXT, _COLUMN.masked.is_distinct_from(kinds))
        with self._transaction() as connection:
            ids = connection.scalars(due).all() if kinds else []
        for some in chunks(ids, 200):
            exchanges = list(self._select(sa.select(_REQUESTS).where(_COLUMN.id.in_(some))))
            with self._transaction() as connection:
                for each in exchanges:
                    before, now = json.loads(each.as_json()), self._row(each)
                    changed = {name: now[name] for name in _TEXTS if now[name] != before[name]}
                    connection.execute(_REQUESTS.update().where(_COLUMN.id == each.id).values(**changed, masked=kinds))
                    has_changed |= bool(changed)
        if has_changed and self._file:
            compact_sqlite(self._file)

    def requests(self) -> Iterator[Exchange]:
        return self._select(sa.select(_REQUESTS))

    def erase(self, ids: list[str]) -> None:
        with self._transaction() as connection:
            for some in chunks(ids):
                connection.execute(_REQUESTS.delete().where(_COLUMN.id.in_(some)))
        if ids and self._file:
            compact_sqlite(self._file)

    def _row(self, exchange: Exchange) -> dict[str, Any]:
        own = exchange.masked(self._redact, self._system_prompt) if self._redact else exchange
        return dict(json.loads(own.as_json()), masked=" ".join(sorted(self._redact)))

    def _transaction(self) -> AbstractContextManager[sa.Connection]:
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
            _REQUESTS.create(self._engine, checkfirst=True)
            self._add_missing_columns()

    def _add_missing_columns(self) -> None:
        present = {each["name"] for each in sa.inspect(self._engine).get_columns(_REQUESTS.name)}
        if missing := [column for column in _COLUMN if column.name not in present]:
            with self._engine.begin() as connection:
                for column in missing:
                    definition = sa.schema.CreateColumn(column).compile(connection)
                    connection.exec_driver_sql(f"ALTER TABLE {_REQUESTS.name} ADD COLUMN {definition}")
                for index in _REQUESTS.indexes:
                    index.create(connection, checkfirst=True)

    def _select(self, query: sa.Select[Any]) -> Iterator[Exchange]:
        with self._transaction() as connection:
            for row in connection.execution_options(yield_per=1000).execute(query.where(self._own, _HAS_TEXT)):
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
