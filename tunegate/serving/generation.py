"""Serves a language model: the prompt's tokens, an engine that completes them, and the text that they become."""

import json
import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import lru_cache

from tunegate.config.schema import Pipeline
from tunegate.data.templates.template import RejectedError
from tunegate.engine.completion import Request, Token
from tunegate.errors import InputError
from tunegate.methods.chat.examples import AnswerRenderer
from tunegate.methods.classify.tunegate_classifier import Scope, text_of
from tunegate.methods.scoring import ModelSpec
from tunegate.records import Chat, Message, shared_length, strings
from tunegate.registry.version import NGRAM_SCOPE, VersionFolder
from tunegate.serving.engines import load_engine
from tunegate.serving.parsing import AnswerParser, ResponseFormat
from tunegate.serving.protocol import ApiError, Json, Parts, Sampling
from tunegate.serving.version import Reply, ServedVersion, logprob_entry

_CHARACTERS_A_TOKEN = 6  # more than in usual text


class ServedLanguageModel(ServedVersion):
    def __init__(self, pipeline: Pipeline, number: int, folder: VersionFolder, spec: ModelSpec) -> None:
        super().__init__(pipeline, number, folder, spec)
        calibration = self.answers.calibration
        self._scope = Scope.read(folder.path / NGRAM_SCOPE) if calibration and calibration.scope else None
        self._opening = lru_cache(maxsize=64)(self._find_opening)
        renderer = AnswerRenderer(spec.rendering)
        self.chat = renderer.chat
        self.form = ResponseFormat.of(renderer.chat)
        self._decoding = renderer.decoding(spec.answers)
        self.engine = load_engine(pipeline, self.name, spec, folder.known_scores())
        self._max_length, self._max_tokens = spec.rendering.max_length, pipeline.endpoint.max_tokens

    def is_alive(self) -> bool:
        return self.engine.is_alive()

    async def unload(self) -> None:
        await self.engine.unload()

    @property
    def _context(self) -> int:
        return int(min(self._max_length, self.engine.context))

    def _reply(self, chat: Chat, options: Sampling, *, ranked: bool) -> "Generation":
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
        if self._scope:
            answer.familiarity = self._scope.lexical_familiarity([text_of(chat["messages"])]).item()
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


class Generation(Reply):
    version: ServedLanguageModel

    def __init__(self, version: ServedLanguageModel, chat: Chat, request: Request, parser: AnswerParser) -> None:
        super().__init__(version, chat)
        self.tokens = list[Token]()
        self._request, self._parser, self._decode = request, parser, version.chat.template.decode
        self._window = self._decoded = self._reported = 0

    async def stream(self) -> AsyncGenerator[Parts]:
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
                yield parts
                if self._parser.is_stopped or token.id in self._request.stops:
                    break
        parts = self._parser.feed(self._new_text(is_last=True))
        parts += self._parser.finish()
        parts.content = rename(held + parts.content)
        self.parts += parts
        if choices := self._request.choices:
            self.log_probability = choices.log_probability(self.tokens)
        yield parts

    @property
    def finish_reason(self) -> str:
        is_cut = len(self.tokens) >= self._request.limit and self.tokens[-1].id not in self._request.stops
        if is_cut and not self._parser.is_stopped:
            return "length"
        return "tool_calls" if self.parts.calls else "stop"

    def sureness(self) -> float | None:
        """For free text, the geometric mean of the tokens' probabilities."""
        if self._request.choices:
            return self.confidence
        known = [token.logprob for token in self.tokens if token.logprob is not None]
        return math.exp(sum(known) / len(known)) if known else None

    def token_counts(self) -> tuple[int, int]:
        return len(self._request.prompt), len(self.tokens)

    def logprobs(self) -> list[Json]:
        anchor = self.version.chat.stop_ids[:1]  # some tokenizers drop a space at the start of a text
        tokens, self._reported = self.tokens[self._reported :], len(self.tokens)

        def entry(token: int, logprob: float | None) -> Json:
            return logprob_entry(self._decode([*anchor, token])[len(self._decode(anchor)) :], logprob)

        return [
            entry(each.id, each.logprob) | {"top_logprobs": [entry(*other) for other in each.alternatives]}
            for each in tokens
            if each.id not in self._request.stops
        ]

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
