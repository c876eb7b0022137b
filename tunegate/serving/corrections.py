"""Answers a conversation that a person has corrected with that correction, before any version has learnt it."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from tunegate.answers.base import FreeText
from tunegate.answers.renaming import Renaming
from tunegate.config.schema import Pipeline
from tunegate.personal_data import Masks, has_placeholder
from tunegate.records import Chat, masked
from tunegate.serving.conversion import converted_correction, fills_schemas
from tunegate.serving.loaded import in_thread
from tunegate.serving.protocol import ApiError, Json, Output, Parts
from tunegate.serving.request_log import RequestLog
from tunegate.serving.version import ServedVersion, logprob_entry
from tunegate.store.exchanges import conversation_of
from tunegate.store.home import Home

_WAITING_SECONDS = 2


@dataclass
class Corrected:
    """It goes over the wire as a model's reply does."""

    model: str
    chat: Json
    text: str
    """As it is logged."""
    sent: Parts

    @property
    def finish_reason(self) -> str:
        return "tool_calls" if self.sent.calls else "stop"

    def token_counts(self) -> tuple[int, int]:
        return 0, 0

    def logprobs(self) -> list[Json]:
        return [logprob_entry(self.sent.content, 0) | {"top_logprobs": []}]

    def judgement(self) -> Json:
        return {"confidence": 1.0, "out_of_scope": False, "corrected": True}


class _Known(NamedTuple):
    text: str
    call: int | None
    at: float


class Corrections:
    def __init__(self, pipeline: Pipeline, log: RequestLog) -> None:
        self._pipeline, self._log, self._turn = pipeline, log, asyncio.Lock()
        self._stamp_file = Home.of(pipeline).corrected
        self._known = dict[int, _Known]()
        self._state: object = None
        self._stamp: bytes | None = None

    async def refresh(self) -> None:
        """A log that cannot be read leaves the corrections as they were, and is reported by its writer."""
        stamp = self._read_stamp()
        with suppress(Exception):
            async with asyncio.timeout(_WAITING_SECONDS), self._turn:
                await in_thread(self._read)
        self._stamp = stamp

    async def are_there_any(self) -> bool:
        """A correction that was made on this machine counts from the very next request."""
        if self._pipeline.endpoint.log and self._read_stamp() != self._stamp:
            await self.refresh()
        return bool(self._known)

    def find(
        self, chat: Chat, output: Output | None, call: int | None, version: ServedVersion | None
    ) -> Corrected | None:
        """`version` is the champion, if it knows this kind of `call`. A schema that is unfit finds none.

        The conversation was logged as it came, or as the champion is given it.
        """
        data, answers = self._pipeline.data, version.answers if version else FreeText()
        model = version.name if version else f"{self._pipeline.name}@fallback"
        chat = Chat(messages=chat["messages"]) if output and output.is_call else chat
        found = []
        for given, own_masks in [(chat, Masks((), {})), *([version.as_given(chat)] if version else [])]:
            logged, masks = masked(given, data.redact, data.system_prompt)
            known = self._known.get(conversation_of(logged))
            if known and (known.call == call or (version and None in (known.call, call))):
                found.append((known, logged, masks, own_masks))
        if not found:
            return None
        known, logged, masks, own_masks = max(found, key=lambda each: each[0].at)
        text = own_masks.restore(masks.restore(known.text))
        is_personal = (masks or own_masks) and not fills_schemas(answers)  # it may have been for another customer
        if is_personal or (data.redact and has_placeholder(text)):
            return None
        pseudonyms = own_masks.pseudonyms() + masks.pseudonyms()
        try:
            sent = converted_correction(text, answers, output, model, call is not None) if output else Parts(text)
        except ApiError:
            return None
        return Corrected(model, dict(logged) | ({"pseudonyms": pseudonyms} if pseudonyms else {}), known.text, sent)

    def _read(self) -> None:
        traffic, rename = self._log.traffic, Renaming(self._pipeline.data.rename)
        if (state := traffic.state_of_corrections()) != self._state:
            self._known = {
                each.conversation: _Known(rename(each.correction or ""), each.call, each.corrected_at or 0)
                for each in traffic.corrected()
            }
            self._state = state

    def _read_stamp(self) -> bytes:
        try:
            return self._stamp_file.read_bytes()
        except OSError:
            return b""
