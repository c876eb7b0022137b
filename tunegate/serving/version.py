"""One version, ready to answer: its prompts, its kind of answer, and an engine that has its weights."""

import json
import math
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace
from functools import lru_cache
from threading import Lock
from typing import Literal

from anyio.from_thread import BlockingPortal, start_blocking_portal

from tunegate.answers.renaming import Renaming
from tunegate.config.schema import Pipeline
from tunegate.data.profile import system_prompt_of, without_system_prompt
from tunegate.data.templates.template import RejectedError
from tunegate.engine.completion import Request, Token
from tunegate.errors import InputError
from tunegate.methods.chat.examples import AnswerRenderer
from tunegate.records import Chat, Message, shared_length, strings, with_system_prompt
from tunegate.registry.registry import Registry
from tunegate.registry.version import VersionFolder
from tunegate.serving.engines import load_engine
from tunegate.serving.parsing import AnswerParser, Parts, ResponseFormat
from tunegate.serving.protocol import ApiError, Json, Sampling

UnseenPrompt = Literal["used", "set_aside"]
_LOADING = Lock()  # transformers changes global state while it loads
_CHARACTERS_A_TOKEN = 6  # more than in usual text
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class ServedVersion:
    def __init__(self, pipeline: Pipeline, number: int, folder: VersionFolder) -> None:
        self.number = number
        self.name = f"{pipeline.name}@{number}"
        if not folder.report().is_chat:
            raise InputError(
                f"Version {number} of {pipeline.name} was not trained to answer messages.\n"
                f"Try it with: tunegate sample {pipeline.name} PROMPT"
            )
        spec = Registry.of(pipeline).spec(folder)
        self.rename = Renaming(pipeline.data.rename)
        self.answers, self.profile = spec.answers.renamed(self.rename), folder.profile()
        is_from_settings = self.profile.system_prompt == folder.report().system_prompt
        self._prompt_in_rows = None if is_from_settings else self.profile.system_prompt
        self._sets_aside = spec.sets_aside_system_prompt
        self._opening = lru_cache(maxsize=64)(self._find_opening)
        with _LOADING:
            renderer = AnswerRenderer(spec.rendering)
            self.chat = renderer.chat
            self.form = ResponseFormat.of(renderer.chat)
            self._decoding = renderer.decoding(spec.answers)
            self.engine = load_engine(pipeline, self.name, spec, folder.known_scores())
        self._max_length, self._max_tokens = spec.rendering.max_length, pipeline.endpoint.max_tokens

    @property
    def _context(self) -> int:
        return int(min(self._max_length, self.engine.context))

    async def try_out(self) -> None:
        """Warm up by generating one token, which checks the engine and puts the system prompt in its KV cache."""
        answer = self.answer({"messages": [Message(role="user", content="a")]}, Sampling(max_tokens=1, logprobs=True))
        await answer.complete()

    def answer(self, chat: Chat, options: Sampling, *, ranked: bool = False) -> "Generation":
        """An answer that is not begun yet. With `ranked`, free text gets a confidence too."""
        own_prompt = system_prompt_of(chat["messages"])
        is_seen = self.profile.has_seen(chat)
        chat = without_system_prompt(chat) if self._sets_aside else chat
        # A correction is trained as it is logged, so it needs the system prompt that the training rows have.
        chat = {**chat, "messages": with_system_prompt(chat["messages"], self._prompt_in_rows)}
        self.refuse_control_tokens("\n".join(strings(chat)), "messages")
        try:
            text = self.chat.prompt(chat)
        except (RejectedError, InputError) as error:
            problem = str(error).partition("\n")[0].rstrip(".")
            raise ApiError(400, f"The model cannot read this conversation: {problem}.", param="messages") from None
        prompt = self._encoded(text)
        system = [message for message in chat["messages"][:1] if message["role"] == "system"]
        request = replace(
            self._decoding,
            prompt=prompt,
            limit=min(
                options.max_completion_tokens or options.max_tokens or self._max_tokens, self._context - len(prompt)
            ),
            shared=shared_length(prompt[:-1], self._opening(json.dumps({**chat, "messages": system}))),
            temperature=options.temperature,
            top_p=options.top_p,
            seed=options.seed,
        )
        if options.logprobs or (ranked and not request.choices):
            request = replace(request, alternatives=options.top_logprobs)
        answer = Generation(self, chat, request, AnswerParser(self.form, text, chat.get("tools", []), options.stop))
        if not is_seen:
            answer.unseen_prompt = "set_aside" if self._sets_aside else "used"
            answer.set_aside = own_prompt if self._sets_aside else ""
        return answer

    def _encoded(self, text: str) -> list[int]:
        """Tokenize a prompt, or raise if it exceeds the context.

        Prefixes of doubling length are tokenized, so that a huge text is refused cheaply.
        """
        size = _CHARACTERS_A_TOKEN * self._context
        while True:
            [tokens] = self.chat.template.encode([text[:size]])
            is_whole = size >= len(text)
            if is_whole and len(tokens) < self._context:
                return tokens
            if is_whole or len(tokens) > self._context + _CHARACTERS_A_TOKEN:  # a cut word may take a few tokens more
                count = f"{len(tokens):,}" if is_whole else f"about {len(tokens) * len(text) // size:,}"
                problem = f"The conversation has {count} tokens, and the model reads {self._context:,}."
                raise ApiError(400, problem, "context_length_exceeded", "messages")
            size *= 2

    def refuse_control_tokens(self, text: str, param: str) -> None:
        if token := self.chat.control_token.search(text):
            raise ApiError(400, f"The text contains the model's control token {token[0]}. Remove it.", param=param)

    def _find_opening(self, system_and_tools: str) -> list[int]:
        """The tokens that all prompts with this system prompt and these tools start with."""
        chat = json.loads(system_and_tools)
        asked = (chat | {"messages": [*chat["messages"], Message(role="user", content=word)]} for word in "a1")
        one, other = self.chat.template.encode(list(map(self.chat.prompt, asked)))
        return one[: shared_length(one, other)]


class Generation:
    def __init__(self, version: ServedVersion, chat: Chat, request: Request, parser: AnswerParser) -> None:
        self.chat = chat
        """The conversation that the model is given."""
        self.unseen_prompt: UnseenPrompt | None = None
        """What became of the request's system prompt, if the version was not trained on it."""
        self.set_aside = ""
        """Its text, if the model is not given it."""
        self.version = version
        self.parts = Parts()
        self.tokens = list[Token]()
        self._request, self._parser, self._decode = request, parser, version.chat.template.decode
        self._window = self._decoded = 0

    async def stream(self) -> AsyncGenerator[tuple[Parts, list[Token]]]:
        """What each token adds. The last step has no token, and gives what was held back.

        Under `data.rename`, that is all of the text, since only a whole answer can be renamed.
        """
        rename, held = self.version.rename, ""
        async with aclosing(self.version.engine.generate(self._request)) as tokens:
            async for token in tokens:
                self.tokens.append(token)
                parts = self._parser.feed(self._new_text())
                if rename:
                    held, parts.content = held + parts.content, ""
                self.parts += parts
                yield parts, [token]
                if self._parser.is_stopped or token.id in self._request.stops:
                    break
        parts = self._parser.feed(self._new_text(is_last=True))
        parts += self._parser.finish()
        parts.content = rename(held + parts.content)
        self.parts += parts
        yield parts, []

    async def complete(self) -> None:
        async with aclosing(self.stream()) as steps:
            async for _ in steps:
                pass

    @property
    def finish_reason(self) -> str:
        is_cut = len(self.tokens) >= self._request.limit and self.tokens[-1].id not in self._request.stops
        if is_cut and not self._parser.is_stopped:
            return "length"
        return "tool_calls" if self.parts.calls else "stop"

    @property
    def confidence(self) -> float | None:
        """The chance that the label is right. None for free text, and for a label that the request has cut short."""
        if not (choices := self._request.choices):
            return None
        return self.version.answers.confidence(self.parts.content, choices.log_probability(self.tokens))

    def mean_probability(self) -> float | None:
        known = [token.logprob for token in self.tokens if token.logprob is not None]
        return math.exp(sum(known) / len(known)) if known else None

    def message(self) -> Json:
        return {"role": "assistant", "content": None if self.parts.calls else ""} | self.parts.fields()

    def usage(self) -> Json:
        prompt, answer = len(self._request.prompt), len(self.tokens)
        return {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}

    def logprobs(self, tokens: list[Token]) -> Json:
        anchor = self.version.chat.stop_ids[:1]  # some tokenizers drop a space at the start of a text

        def entry(token: int, logprob: float | None) -> Json:
            text = self._decode([*anchor, token])[len(self._decode(anchor)) :]
            spelt = None if "\ufffd" in text else list(text.encode())
            return {"token": text, "logprob": max(logprob or 0.0, _LOWEST_LOGPROB), "bytes": spelt}

        content = [
            entry(each.id, each.logprob) | {"top_logprobs": [entry(*other) for other in each.alternatives]}
            for each in tokens
            if each.id not in self._request.stops
        ]
        return {"content": content, "refusal": None}

    def _new_text(self, *, is_last: bool = False) -> str:
        """Detokenize incrementally: return the text that the latest tokens have added.

        A token's text depends on the one before it, and may be part of a character, so a few are decoded at once.
        """
        ids = [token.id for token in self.tokens[self._window :]]
        before, now = self._decode(ids[: self._decoded - self._window]), self._decode(ids)
        if len(now) <= len(before) or (now.endswith("\ufffd") and not is_last):
            return ""
        self._window, self._decoded = self._decoded, len(self.tokens)
        return now[len(before) :]


@contextmanager
def serving_here(
    pipeline: Pipeline, number: int, folder: VersionFolder
) -> Iterator[tuple[ServedVersion, BlockingPortal]]:
    """A version for synchronous code. Its event loop has a thread of its own, since the caller may have one running."""
    served = ServedVersion(pipeline, number, folder)
    with start_blocking_portal() as portal:
        try:
            portal.call(served.try_out)
            yield served, portal
        finally:
            portal.call(served.engine.unload)
