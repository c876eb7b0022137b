"""Asks an OpenAI-compatible server, a few requests at a time, and never twice for the same answer."""

import json
import os
import re
import time
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from tunegate.config.servers import Server
from tunegate.data.records import Message
from tunegate.errors import InputError, TransientError
from tunegate.store.files import digest
from tunegate.store.replies import Replies
from tunegate.wording import counted, excerpt, printable

Request = dict[str, Any]
"""The body of a chat completion, less what the server's settings add."""
_FAILURES_IN_AN_OUTAGE = 5
_ABOUT_THE_REQUEST = (400, 413, 422)
_THOUGHT = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)


class Reply(BaseModel):
    text: str = ""
    tool_calls: list[dict[str, Any]] = []
    problem: Literal["cut_off", "empty", "refused", "erased", "rejected", "failed"] | None = None
    """A model refuses to answer, and a server rejects a request. The last two may pass, so they are never kept."""
    detail: str = ""
    max_tokens: int = 0


def wire_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """A record's messages as OpenAI's API takes them."""

    def call(own: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(own["function"]["arguments"], ensure_ascii=False)
        return own | {"function": own["function"] | {"arguments": arguments}}

    return [
        {key: value for key, value in message.items() if key in ("role", "content", "tool_call_id")}
        | ({"tool_calls": list(map(call, message["tool_calls"]))} if "tool_calls" in message else {})
        for message in messages
    ]


class ChatServer:
    def __init__(self, settings: Server, name: str, replies: Path) -> None:
        """`name` is the key of the settings, as in data.teacher."""
        self._settings, self._name, self._replies = settings, name, Replies(replies)
        self._since = self._replies.run_started() or time.time()

    def api_key(self) -> str:
        """Never empty, or the client would send OPENAI_API_KEY to a server that it was not meant for."""
        if not (variable := self._settings.key_env):
            return "none"
        if not re.fullmatch(r"[!-~]+", key := os.environ.get(variable, "").strip()):
            raise InputError(f"{self._name}: set the environment variable {variable} to the server's key, and no more.")
        return key

    def allowance(self) -> int:
        """What is left of the cap, which all steps, retries and workers of a run share."""
        return max(0, self._settings.max_requests - self._replies.count(self._name, self._since))

    def cached(self, requests: Sequence[Request]) -> list[Reply | None]:
        """An unusable reply is asked for again once `max_tokens` has changed."""
        keys = list(map(self._key, requests))
        found = {key: Reply.model_validate_json(text) for key, text in self._replies.find(keys).items()}
        valid = {
            key: own for key, own in found.items() if not own.problem or own.max_tokens == self._settings.max_tokens
        }
        return list(map(valid.get, keys))

    def require_allowance(self, count: int, *, of_whole_cap: bool = False) -> None:
        if count > (left := self._settings.max_requests if of_whole_cap else self.allowance()):
            raise InputError(
                f"{self._name}: this takes up to {counted(count, 'request')}, and the cap leaves {left:,}.\n"
                f"Raise {self._name}.max_requests, or ask about fewer rows."
            )

    def ask(self, requests: Sequence[Request]) -> list[Reply]:
        """Raises if the server refuses the key or is down. What it has answered until then is kept."""
        keys = list(map(self._key, requests))
        replies = {key: reply for key, reply in zip(keys, self.cached(requests), strict=True) if reply}
        if missing := {key: request for key, request in zip(keys, requests, strict=True) if key not in replies}:
            self.require_allowance(len(missing))
            replies |= self._fetch_all(missing)
        return [replies[key] for key in keys]

    def withdraw(self, request: Request) -> None:
        """Remove an answer that has erased text, such that it is not asked for again."""
        reply = Reply(problem="erased", max_tokens=self._settings.max_tokens)
        self._replies.add(self._key(request), "withdrawn", "", reply.model_dump_json())

    def _fetch_all(self, requests: dict[str, Request]) -> dict[str, Reply]:
        replies, failures = {}, 0
        with closing(self._fetched(requests)) as fetched:
            for key, reply in fetched:
                replies[key], failures = reply, failures + 1 if reply.problem == "failed" else 0
                if failures == _FAILURES_IN_AN_OUTAGE:
                    raise self.outage(reply)
        return replies

    def outage(self, last: Reply) -> TransientError:
        return TransientError(
            f"{self._name}: {self._settings.url} does not answer: {last.detail}\nIts answers so far are kept."
        )

    def _fetched(self, requests: dict[str, Request]) -> Generator[tuple[str, Reply]]:
        import openai  # slow to import

        settings, pool = self._settings, ThreadPoolExecutor(self._settings.concurrency)
        with openai.OpenAI(
            base_url=settings.url, api_key=self.api_key(), timeout=settings.timeout, max_retries=settings.retries
        ) as client:
            try:
                futures = {pool.submit(self._fetch, client, request): key for key, request in requests.items()}
                yield from ((futures[future], future.result()) for future in as_completed(futures))
            finally:
                pool.shutdown(cancel_futures=True)  # those in progress are paid for, so they are awaited and kept

    def _fetch(self, client: Any, request: Request) -> Reply:
        import openai

        settings = self._settings
        options = {"model": settings.model, "max_completion_tokens": settings.max_tokens}
        options |= {} if settings.temperature is None else {"temperature": settings.temperature}
        try:
            reply = self._read(client.chat.completions.create(**request, **options).choices[0])
        except openai.APIStatusError as error:
            status, detail = error.status_code, self._quoted(error.message)
            if status in _ABOUT_THE_REQUEST:
                return Reply(problem="rejected", detail=detail)
            if status >= 500 or status in (408, 409, 429):
                return Reply(problem="failed", detail=detail)
            key = f"the key in {settings.key_env}" if settings.key_env else "key_env, since no key was sent"
            advice = f"Check {key if status in (401, 402, 403) else 'url, which as a rule ends in /v1, and model'}."
            raise InputError(f"{self._name}: {settings.url} refuses the request: {detail}\n{advice}") from None
        except openai.APIError as error:
            return Reply(problem="failed", detail=self._quoted(error.message))
        except (ValueError, LookupError, AttributeError, TypeError):  # the client does not validate a reply
            return Reply(problem="failed", detail="Its reply is not a whole chat completion.")
        self._keep(request, reply)
        return reply

    def _read(self, choice: Any) -> Reply:
        message, ending = choice.message, choice.finish_reason
        if ending in ("error", "abort"):
            raise ValueError(ending)
        if ending == "length":
            return Reply(problem="cut_off", detail=f"It is longer than {self._name}.max_tokens.")
        if ending == "content_filter" or message.refusal:
            return Reply(problem="refused", detail=self._quoted(message.refusal or "A content filter stopped it."))
        text = _THOUGHT.sub("", message.content or "").strip().encode(errors="replace").decode()
        calls = [call.model_dump(include={"id", "type", "function"}) for call in message.tool_calls or []]
        return Reply(text=text, tool_calls=calls) if text or calls else Reply(problem="empty")

    def _quoted(self, text: str) -> str:
        """A server may repeat the key in its error, whole or with its middle hidden."""
        if self._settings.key_env:
            text = re.sub(r"[\w-]+\*{3,}[\w-]*", "…", text.replace(self.api_key(), "…"))
        return printable(excerpt(text, 300))

    def _keep(self, request: Request, reply: Reply) -> None:
        kept = reply.model_copy(update={"max_tokens": self._settings.max_tokens})
        self._replies.add(
            self._key(request), self._name, json.dumps(request, ensure_ascii=False), kept.model_dump_json()
        )

    def _key(self, request: Request) -> str:
        return digest([self._settings.url, self._settings.model, self._settings.temperature, request])
