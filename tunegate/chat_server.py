"""A client for an OpenAI-compatible server, with bounded concurrency, a request cap and a cache of replies."""

import json
import re
import time
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from tunegate.config.servers import Server
from tunegate.errors import InputError, TransientError
from tunegate.records import Message
from tunegate.store.files import digest
from tunegate.store.replies import Replies
from tunegate.wording import counted, printable, quoted

Request = dict[str, Any]
"""The body of a chat completion, less what the server's settings add."""
_FAILURES_IN_A_ROW = 5
_UNSUPPORTED = re.compile(r"(?i)support|instead|deprecated|unknown|unrecogni[sz]ed|not (allowed|permitted)|only")
_ABOUT_THE_REQUEST = (400, 413, 422)
_STOCK_REFUSAL = re.compile(
    r"(?i)((i'?m |i am )?sorry,? (but )?)?i (can'?t|cannot|won't) (help|assist|comply) with (that|this)( request)?\.?"
)
_THOUGHT = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)


class Reply(BaseModel):
    text: str = ""
    tool_calls: list[dict[str, Any]] = []
    problem: Literal["cut_off", "empty", "refused", "erased", "rejected", "failed"] | None = None
    """"refused" comes from the model and "rejected" from the server.

    "rejected" and "failed" may be transient, so those replies are never cached.
    """
    detail: str = ""
    max_tokens: int = 0


def read_answer(message: Mapping[str, Any], ending: str | None) -> Reply:
    """An assistant's message without its reasoning, or why it is unusable. `ending` is its finish_reason."""
    if ending == "length":
        return Reply(problem="cut_off")
    if ending == "content_filter" or message.get("refusal"):
        return Reply(problem="refused", detail=message.get("refusal") or "A content filter stopped it.")
    text = _THOUGHT.sub("", message.get("content") or "").strip().encode(errors="replace").decode()
    calls = [{name: call.get(name) for name in ("id", "type", "function")} for call in message.get("tool_calls") or []]
    return Reply(text=text, tool_calls=calls) if text or calls else Reply(problem="empty")


def is_stock_refusal(text: str) -> bool:
    return bool(_STOCK_REFUSAL.fullmatch(text.replace("’", "'")))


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
        self._settings = settings
        self._name = name
        self._replies = Replies(replies)
        self._since = self._replies.run_started() or time.time()
        self._refused: set[str] = set()
        """The options that were sent by default, and that the server has refused."""

    def api_key(self) -> str:
        return self._settings.api_key(self._name)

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
        """Replace a cached answer that contains erased text with a tombstone, so that it is not requested again."""
        reply = Reply(problem="erased", max_tokens=self._settings.max_tokens)
        self._replies.add(self._key(request), "withdrawn", "", reply.model_dump_json())

    def _fetch_all(self, requests: dict[str, Request]) -> dict[str, Reply]:
        import openai  # slow to import

        settings = self._settings
        replies = {}
        in_a_row = Counter[str | None]()
        http = openai.DefaultHttpxClient(event_hooks={"response": [_spare_retries_without_quota]})
        patience: dict[str, Any] = {"timeout": settings.timeout, "max_retries": settings.retries}
        with (
            openai.OpenAI(base_url=settings.url, api_key=self.api_key(), http_client=http, **patience) as client,
            closing(self._fetched(client, requests)) as fetched,
        ):
            for key, reply in fetched:
                replies[key] = reply
                in_a_row = Counter({reply.problem: in_a_row[reply.problem] + 1})  # another outcome resets the streak
                if in_a_row["failed"] == _FAILURES_IN_A_ROW:
                    raise self.outage(reply)
                if in_a_row["rejected"] == _FAILURES_IN_A_ROW:
                    self._require_any_accepted(client, requests[key])
        return replies

    def _require_any_accepted(self, client: Any, like: Request) -> None:
        """Raise if the server rejects even a trivial request: then the settings are at fault, not the rows."""
        greeting = {key: value for key, value in like.items() if key != "tools"}
        reply = self._send(client, greeting | {"messages": [{"role": "user", "content": "Hello"}]})
        if reply.problem == "rejected":
            advice = f"Check the settings of {self._name}."
            if "response_format" in like:
                advice = f"If that is about response_format, set {self._name}.structured: false"
            raise InputError(f"{self._name}: the server rejects the requests: {reply.detail}\n{advice}")

    def outage(self, last: Reply) -> TransientError:
        return TransientError(
            f"{self._name}: {self._settings.url} does not answer: {last.detail}\nIts answers so far are kept."
        )

    def _fetched(self, client: Any, requests: dict[str, Request]) -> Generator[tuple[str, Reply]]:
        """A request is sent only once an earlier reply has been looked at, so a refusal stops the rest."""
        waiting = iter(requests.items())
        sent = dict[Future[Reply], str]()
        # On exit, requests in flight finish and are cached.
        with ThreadPoolExecutor(self._settings.concurrency) as pool:
            while True:
                for key, request in islice(waiting, self._settings.concurrency - len(sent)):
                    sent[pool.submit(self._fetch, client, request)] = key
                if not sent:
                    return
                for future in wait(sent, return_when=FIRST_COMPLETED).done:
                    yield sent.pop(future), future.result()

    def _fetch(self, client: Any, request: Request) -> Reply:
        reply = self._send(client, request)
        if reply.problem not in ("rejected", "failed"):
            self._keep(request, reply)
        return reply

    def _send(self, client: Any, request: Request) -> Reply:
        import openai

        settings = self._settings
        options = self._options()
        try:
            return self._read(client.chat.completions.create(**request, **options).choices[0])
        except openai.APIStatusError as error:
            status = error.status_code
            detail = self._quoted(error.message)
            if status in _ABOUT_THE_REQUEST and (option := _refused_option(options, error.message)):
                self._refused.add(option)
                return self._send(client, request)
            if status in _ABOUT_THE_REQUEST:
                return Reply(problem="rejected", detail=detail)
            if _is_out_of_quota(error.response):
                raise InputError(
                    f"{self._name}: the account at {settings.url} has no quota left: {detail}\n"
                    "Add credit or raise its limit, and run again. Its answers so far are kept."
                ) from None
            if status >= 500 or status in (408, 409, 429):
                return Reply(problem="failed", detail=detail)
            key = f"the key in {settings.key_env}" if settings.key_env else "key_env, since no key was sent"
            advice = f"Check {key if status in (401, 402, 403) else 'url, which as a rule ends in /v1, and model'}."
            raise InputError(f"{self._name}: {settings.url} refuses the request: {detail}\n{advice}") from None
        except openai.APIError as error:
            return Reply(problem="failed", detail=self._quoted(error.message))
        except (ValueError, LookupError, AttributeError, TypeError):  # the client does not validate a reply
            return Reply(problem="failed", detail="Its reply is not a whole chat completion.")

    def _options(self) -> dict[str, Any]:
        """The request's options. The limit is sent as max_tokens, unless the server has asked for the newer name.

        Several servers know only max_tokens, and would silently ignore max_completion_tokens.
        """
        settings = self._settings
        limit = "max_completion_tokens" if "max_tokens" in self._refused else "max_tokens"
        options = {"model": settings.model, limit: settings.max_tokens, "temperature": settings.temperature}
        return {name: value for name, value in options.items() if value is not None and name not in self._refused}

    def _read(self, choice: Any) -> Reply:
        if choice.finish_reason in ("error", "abort"):
            raise ValueError(choice.finish_reason)
        reply = read_answer(choice.message.model_dump(warnings=False), choice.finish_reason)
        if reply.problem == "cut_off":
            reply.detail = f"It is longer than {self._name}.max_tokens."
        elif reply.problem == "refused":
            reply.detail = self._quoted(reply.detail)
        return reply

    def _quoted(self, text: str) -> str:
        """A server's message, without the API key (even partly masked), and quoted since it may repeat the row."""
        if self._settings.key_env:
            text = re.sub(r"[\w-]+\*{3,}[\w-]*", "…", text.replace(self.api_key(), "…"))
        return printable(quoted(text, 300))

    def _keep(self, request: Request, reply: Reply) -> None:
        kept = reply.model_copy(update={"max_tokens": self._settings.max_tokens})
        self._replies.add(
            self._key(request), self._name, json.dumps(request, ensure_ascii=False), kept.model_dump_json()
        )

    def _key(self, request: Request) -> str:
        return digest([self._settings.url, self._settings.model, self._settings.temperature, request])


def _refused_option(options: dict[str, Any], error: str) -> str | None:
    """The option that this error refuses, if it was only sent by default. Reasoning models refuse both of these."""
    if not _UNSUPPORTED.search(error):
        return None
    if "max_tokens" in options and "max_completion_tokens" in error:
        return "max_tokens"
    return "temperature" if options.get("temperature") == 0 and "temperature" in error else None


def _is_out_of_quota(response: Any) -> bool:
    """OpenAI reports an exhausted quota as a 429, like a rate limit, but retrying does not help."""
    return response.status_code == 429 and b"insufficient_quota" in response.read()


def _spare_retries_without_quota(response: Any) -> None:
    if _is_out_of_quota(response):
        response.headers["x-should-retry"] = "false"
