"""A logged request with its answer, and the table that holds such rows."""

import json
from collections.abc import Collection, Mapping
from typing import Any, Literal, Self

import sqlalchemy as sa
from pydantic import BaseModel, Field

from tunegate.personal_data import Kind, Masks, pseudonym
from tunegate.store.files import digest

_JSON = sa.JSON(none_as_null=True)
FLAGGED = {name: sa.column(name).is_(sa.true()) for name in ("out_of_scope", "differs")}
REQUESTS = sa.Table(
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
    sa.Column("conversation", sa.BigInteger),
    sa.Column("masked", sa.String(64)),  # the kinds of personal data that its texts are masked for
    *(
        sa.Index(f"tunegate_requests_1_{name}", "pipeline", name)
        for name in ("at", "corrected_at", "scored_at", "sampled_at")
    ),
    # The review's queue is read from these alone, however often a conversation repeats.
    sa.Index("tunegate_requests_1_doubts", "pipeline", "confidence", "conversation", "id"),
    *(
        sa.Index(
            f"tunegate_requests_1_{name}",
            "pipeline",
            "at",
            "conversation",
            "id",
            name,
            sqlite_where=where,
            postgresql_where=where,
        )
        for name, where in FLAGGED.items()
    ),
)
COLUMN = REQUESTS.c
HAS_TEXT = COLUMN.chat.is_not(None)
FALLBACK = 0
"""The version of a request that the fallback has answered."""
Route = Literal[
    "sampled",
    "asked",
    "unproven",
    "broken",
    "other_call",
    "unreadable",
    "out_of_scope",
    "unsure",
    "outage",
    "corrected",
    "audited",
]
"""Why a request went to the fallback. In an `outage` the champion answered in its place, and if `corrected`, a person's
earlier correction did. An `audited` row is no request, but one of the data that a person has corrected.
"""
Problem = Literal["cut_off", "empty", "refused", "unreadable"]


def conversation_of(chat: Mapping[str, Any]) -> int:
    """A hash that is the same for all requests that the model was given alike."""
    return int(digest([chat.get("messages"), chat.get("tools")])[:15], 16)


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
    corrected_at: float | None = Field(None, exclude=True)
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
    def conversation(self) -> int:
        return conversation_of(self.chat)

    def said(self, most: int) -> str:
        """The conversation for a person to read, without the system prompt. A long one loses its beginning."""
        turns = [turn for turn in self.chat["messages"] if turn["role"] != "system"]
        text: str = (
            turns[0]["content"]
            if len(turns) == 1
            else "\n".join(f"{turn['role']}: {turn['content']}" for turn in turns)
        )
        return text if len(text) <= most else f"…{text[-most:]}"
