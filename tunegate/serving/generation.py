"""Serves a language model: the prompt's tokens, an engine that completes them, and the text that they become."""

import json
import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import lru_cache

from tunegate.answers.schemas import SchemaError, branches
from tunegate.config.schema import Pipeline
from tunegate.data.templates.template import RejectedError
from tunegate.engine.completion import Constraint, Request, Token, log_probability
from tunegate.engine.grammar import Grammar
from tunegate.errors import InputError
from tunegate.methods.chat.constraints import Constraints
from tunegate.methods.chat.examples import AnswerRenderer
from tunegate.methods.classify.lexical_scopes import lexical_scope
from tunegate.methods.classify.tunegate_classifier import text_of
from tunegate.methods.scoring import ModelSpec
from tunegate.records import Chat, Message, shared_length, strings
from tunegate.registry.version import VersionFolder
from tunegate.serving.conversion import checked_conversion
from tunegate.serving.engines import load_engine
from tunegate.serving.parsing import AnswerParser, ResponseFormat
from tunegate.serving.protocol import ApiError, Json, Output, Parts, Sampling
from tunegate.serving.version import Reply, ServedVersion, logprob_entry

_CHARACTERS_A_TOKEN = 6  # more than in usual text


class ServedLanguageModel(ServedVersion):
    def __init__(self, pipeline: Pipeline, number: int, folder: VersionFolder, spec: ModelSpec) -> None:
        super().__init__(pipeline, number, folder, spec)
        self._scope = lexical_scope(folder.path)
        self._opening = lru_cache(maxsize=64)(self._find_opening)
        renderer = AnswerRenderer(spec.rendering)
        self.chat = renderer.chat
        self.form = ResponseFormat.of(renderer.chat)
        self._stops, self._constraints = renderer.stops, Constraints(renderer, spec.answers)
        self._constraints.own([])  # which reads the vocabulary
        self.engine = load_engine(pipeline, self.name, spec, folder.known_scores())
        self._max_length, self._max_tokens = spec.rendering.max_length, pipeline.endpoint.max_tokens

    def is_alive(self) -> bool:
        return self.engine.is_alive()

    async def unload(self) -> None:
        await self.engine.unload()

    @property
    def _context(self) -> int:
        return int(min(self._max_length, self.engine.context))

    def _reply(self, chat: Chat, options: Sampling, output: Output | None, *, ranked: bool) -> "Generation":
        self.refuse_control_tokens("\n".join(strings(chat)), "messages")
        if output and output.is_call and not self.chat.takes_tools():
            chat = Chat(messages=chat["messages"])
        try:
            text = self.chat.prompt(chat)
        except (RejectedError, InputError) as error:
            problem = str(error).partition("\n")[0].rstrip(".")
            raise ApiError(400, f"The model cannot read this conversation: {problem}.", param="messages") from None
        prompt = self._encoded(text)
        system = [message for message in chat["messages"][:1] if message["role"] == "system"]
        constraint = self._constraint(chat, output)
        wanted = options.max_completion_tokens or options.max_tokens or self._max_tokens
        request = Request(
            prompt=prompt,
            limit=min(wanted, self._context - len(prompt)),
            stops=self._stops,
            shared=shared_length(prompt[:-1], self._opening(json.dumps({**chat, "messages": system}))),
            temperature=options.temperature,
            top_p=options.top_p,
            seed=options.seed,
            constraint=constraint,
            alternatives=options.top_logprobs if options.logprobs or (ranked and not constraint) else None,
            logit_bias=self._logit_bias(options),
            frequency_penalty=options.frequency_penalty,
            presence_penalty=options.presence_penalty,
        )
        answer = Generation(self, chat, request, AnswerParser(self.form, text, chat.get("tools", []), options.stop))
        if output and (output.is_call or "uniqueItems" in json.dumps(output.schemas[None])):  # no grammar holds that
            answer.conversion = checked_conversion(output)
        if self._scope:
            answer.familiarity = self._scope.lexical_familiarity([text_of(chat["messages"])]).item()
        return answer

    def _constraint(self, chat: Chat, output: Output | None) -> Constraint | None:
        messages = chat["messages"]
        if not output:
            found = self._constraints.own(messages)
        elif output.is_call:
            found = self._constraints.to_call({str(name): own for name, own in output.schemas.items()}, messages)
        elif all(branch.get("type") in ("object", "array") for branch in branches(output.schemas[None])):
            found = self._constraints.to_schema(output.schemas[None], messages)
        else:
            raise ApiError(400, "response_format: the schema must describe an object.", param=output.param)
        try:
            if found:
                found.start()
        except SchemaError as error:
            raise ApiError(400, str(error), param=output.param if output else "messages") from None
        return found

    def _logit_bias(self, options: Sampling) -> dict[int, float]:
        biases = {int(token): bias for token, bias in options.logit_bias.items()}
        if biases and max(biases) >= len(self.chat.template.tokenizer):
            raise ApiError(400, f"logit_bias: the model has no token {max(biases)}.", param="logit_bias")
        return biases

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
        self._grammar = request.constraint if isinstance(request.constraint, Grammar) else None
        if self._grammar:
            parser.take_as_content()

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
        if self._request.constraint and self.is_whole:
            self.log_probability = log_probability(self.tokens)
            evidence = self._grammar.field_evidence(self.tokens) if self._grammar else {}
            self.field_evidence = {rename.path(path): own for path, own in evidence.items()}
        yield parts

    @property
    def is_whole(self) -> bool:
        has_ended = bool(self.tokens) and self.tokens[-1].id in self._request.stops
        has_left_off = len(self.tokens) < self._request.limit and not self._grammar  # a server may omit the last token
        return (has_ended or has_left_off) and not self._parser.is_stopped

    @property
    def finish_reason(self) -> str:
        return super().finish_reason if self.is_whole or self._parser.is_stopped else "length"

    def sureness(self) -> float | None:
        """For free text, the geometric mean of the tokens' probabilities."""
        if self.version.answers.calibration or self.version.answers.choices:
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
        if self._grammar:
            if not is_last and self.tokens[-1].is_forced:  # it may be a part of the frame
                return ""
            text = self._grammar.text(self.tokens).rstrip("" if is_last else "\ufffd")
            new, self._decoded = text[self._decoded :], max(self._decoded, len(text))
            return new
        ids = [token.id for token in self.tokens[self._window :]]
        before, now = self._decode(ids[: self._decoded - self._window]), self._decode(ids)
        if len(now) <= len(before) or (now.endswith("\ufffd") and not is_last):
            return ""
        self._window, self._decoded = self._decoded, len(self.tokens)
        return now[len(before) :]
