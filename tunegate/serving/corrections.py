"""Answers a conversation that a person has corrected with that correction, before any version has learnt it."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from tunegate.answers.labels import Labels
from tunegate.answers.renaming import Renaming
from tunegate.config.schema import Pipeline
from tunegate.personal_data import Masks, has_placeholder
from tunegate.records import Chat, masked
from tunegate.serving.conversion import own_conversion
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
    chat: Chat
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


class Corrections:
    def __init__(self, pipeline: Pipeline, log: RequestLog) -> None:
        self._pipeline, self._log, self._turn = pipeline, log, asyncio.Lock()
        self._stamp_file = Home.of(pipeline).corrected
        self._texts = dict[int, str]()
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
        return bool(self._texts)

    def find(self, chat: Chat, output: Output | None, version: ServedVersion | None, model: str) -> Corrected | None:
        """The conversation was logged as it came, or as `version` is given it. An unfit schema finds none."""
        data = self._pipeline.data
        chat = Chat(messages=chat["messages"]) if output and output.is_call else chat
        forms = [(chat, Masks((), {})), *([version.as_given(chat)] if version else [])]
        for given, own_masks in forms:
            logged, masks = masked(given, data.redact, data.system_prompt)
            if (text := self._texts.get(conversation_of(logged))) is None:
                continue
            restored = own_masks.restore(masks.restore(text))
            with suppress(ApiError):
                sent = (
                    own_conversion(Labels(answers=[restored]), output, model)(restored) if output else Parts(restored)
                )
                return None if data.redact and has_placeholder(restored) else Corrected(model, logged, text, sent)
        return None

    def _read(self) -> None:
        traffic, rename = self._log.traffic, Renaming(self._pipeline.data.rename)
        if (state := traffic.state_of_corrections()) != self._state:
            self._texts = {each.conversation: rename(each.correction or "") for each in traffic.corrected()}
            self._state = state

    def _read_stamp(self) -> bytes:
        try:
            return self._stamp_file.read_bytes()
        except OSError:
            return b""
