"""Turns conversations and preference pairs into examples whose loss falls on what the assistant says."""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any

from tunegate.data.accounting import IDENTICAL_PAIR, RowError
from tunegate.data.examples import Example, Rendered, Rendering, Shown
from tunegate.data.shapes.dialects import TEMPLATED
from tunegate.data.templates.chat import ChatFormat, RenderedTurn
from tunegate.data.templates.dialect import TOOL_CALL, Outline, stand_in
from tunegate.data.templates.template import RejectedError
from tunegate.errors import InputError
from tunegate.records import Chat, Message, Record, is_pair, shared_length, strings
from tunegate.wording import quoted

_LaidOut = RowError | str | tuple[list[RenderedTurn], tuple[str, ...]]
_SPARE_TOKENS = 32


def answer_limit(setting: int | None, expected_tokens: int) -> int:
    return setting or 2 * expected_tokens + _SPARE_TOKENS


class AnswerRenderer:
    def __init__(self, rendering: Rendering) -> None:
        self.chat = ChatFormat.load(rendering)
        self._template = self.chat.template
        self._max_length = rendering.max_length
        self._remarks = ("the model has no chat template, so the default is used",) if self._template.is_default else ()
        if token := self.chat.control_token.search(rendering.system_prompt or ""):
            raise InputError(f"data.system_prompt contains the model's control token {token[0]}. Remove it.")

    def render(self, records: list[Record]) -> list[Rendered | RowError]:
        """Turn each record into examples, or into the reason why it cannot be used.

        All texts are tokenized in one call, which is several times faster than a call for each.
        """
        laid_out = [self._lay_out(record) for record in records]
        encoded = iter(self._template.encode([text for item in laid_out for text in _texts(item)]))
        results: list[Rendered | RowError] = []
        for item in laid_out:
            tokens = [next(encoded) for _ in _texts(item)]
            if isinstance(item, RowError):
                results.append(item)
            elif isinstance(item, str):
                results.append(self._from_text(tokens[0]))
            else:
                results.append(self._from_turns(*item, prompts=tokens[::2], wholes=tokens[1::2]))
        return results

    def show(self, record: Record, examples: list[Example]) -> list[Shown]:
        def at(example: Example, edge: int) -> int:
            """Decoded from the start each time, since a token's text can depend on what precedes it."""
            return len(self.decode(example.tokens[:edge]))

        return [
            (self.decode(each.tokens), [(at(each, a), at(each, b)) for trained, a, b in each.spans() if trained])
            for each in examples
        ]

    def answer_tokens(self, answers: list[Message], tools: list[dict[str, Any]] | None = None) -> list[list[int]]:
        """The tokens that each answer is trained as. An answer that cannot be rendered is left out."""
        chats = [Chat(messages=[Message(role="user", content="a"), answer]) for answer in answers]
        rendered = self.render([{**chat, "tools": tools} if tools else chat for chat in chats])
        examples = (each.examples[0] for each in rendered if isinstance(each, Rendered))
        return [each.tokens[each.trained.index(True) :] for each in examples]

    @cached_property
    def stops(self) -> list[int]:
        """The tokens that end an answer. A tool call may end with one of its own."""
        called = stand_in(Outline((TOOL_CALL,), has_tools=True))
        endings = (tokens[-1] for tokens in self.answer_tokens(called["messages"], called["tools"]))
        return [
            *self.chat.stop_ids,
            *(each for each in endings if self.chat.control_token.fullmatch(self.decode([each]))),
        ]

    def decode(self, tokens: list[int]) -> str:
        return self._template.decode(tokens)

    def _lay_out(self, record: Record) -> "_LaidOut":
        if token := self.chat.control_token.search("\n".join(strings(record))):
            return RowError("control_token", self._about_control_token(record, token[0]))
        if "text" in record:
            return record["text"] + self._template.eos
        assert "messages" in record
        try:
            return self.chat.turns(record)
        except (RejectedError, InputError) as error:
            if role := self._role_that_must_not_repeat(record):
                problem = f"two {role} turns are adjacent, which this model's template cannot lay out. Join them"
                return RowError("template", problem)
            if isinstance(error, InputError):
                return RowError("template", str(error), fatal=True)
            return RowError("template", f"the chat template rejects it: {quoted(str(error), 300)}")

    def _role_that_must_not_repeat(self, chat: Chat) -> str | None:
        """The role of two adjacent turns, if the template takes the conversation without the first of them."""
        messages = chat["messages"]
        repeated = [at for at, (one, other) in enumerate(pairwise(messages)) if one["role"] == other["role"] != "tool"]
        if not repeated:
            return None
        try:
            self.chat.turns({**chat, "messages": [each for at, each in enumerate(messages) if at not in repeated]})
        except (RejectedError, InputError):
            return None
        return messages[repeated[0]]["role"]

    def _about_control_token(self, record: Record, token: str) -> str:
        texts = [text.strip() for text in strings(record) if self.chat.control_token.search(text)]
        if all(text.endswith(token) and token in self.chat.stop_tokens and text.count(token) == 1 for text in texts):
            return f"ends in the model's end token {token}, which tunegate adds itself. Remove it"
        if any(map(TEMPLATED.search, texts)) or len(self.chat.control_token.findall(texts[0])) > 1:
            return f"is already templated, with {token}. Give the bare messages, and the template is applied to them"
        return f"contains the model's control token {token} as text. Remove it"

    def _from_text(self, tokens: list[int]) -> Rendered:
        """Long text becomes several examples that overlap by one token, so that every token is trained once."""
        if self._template.adds_bos:
            tokens = [self._template.tokenizer.bos_token_id, *tokens]
        windows = [tokens[at : at + self._max_length] for at in range(0, len(tokens) - 1, self._max_length - 1)]
        remarks = ("the text is longer than data.max_length, so it is trained in pieces",) if len(windows) > 1 else ()
        return Rendered([Example(window, [False] + [True] * (len(window) - 1)) for window in windows], None, remarks)

    def _from_turns(
        self, turns: list[RenderedTurn], remarks: tuple[str, ...], *, prompts: list[list[int]], wholes: list[list[int]]
    ) -> Rendered | RowError:
        examples: list[Example] = []
        remarks += self._remarks
        for number, (turn, prompt, tokens) in enumerate(zip(turns, prompts, wholes, strict=True)):
            if tokens[: len(prompt)] != prompt:
                tokens = prompt + self._continuation(turn.answer)
            if len(tokens) > self._max_length:
                if not examples:
                    return RowError("too_long", f"{len(tokens)} tokens, and the limit is {self._max_length}")
                cut = "the conversation is longer than data.max_length, so its last turns are left out"
                return Rendered(examples, turns[number - 1].position + 1, (*remarks, cut))
            # A turn extends the example before it, unless the template has rewritten what came earlier.
            extends = examples and prompt[: len(examples[-1].tokens)] == examples[-1].tokens
            trained = examples.pop().trained if extends else []
            trained = trained + [False] * (len(prompt) - len(trained)) + [True] * (len(tokens) - len(prompt))
            examples.append(Example(tokens, trained))
        return Rendered(examples, None, remarks)

    def _continuation(self, answer: str) -> list[int]:
        """The tokens of an answer whose first token would otherwise merge with the prompt's last.

        The answer is tokenized behind a special token, because some tokenizers put a space before the start of a text.
        """
        anchor, anchored = self._template.encode([self._template.eos, self._template.eos + answer])
        return anchored[len(anchor) :]


def _texts(item: _LaidOut) -> Iterator[str]:
    if isinstance(item, str):
        yield item
    elif not isinstance(item, RowError):
        for turn in item[0]:
            yield from (turn.prompt, turn.prompt + turn.answer)


class PairRenderer(AnswerRenderer):
    """Renders a preference pair as two examples: the chosen one, and then the rejected one.

    A record that is no pair, as a check's own rows may be, is rendered as it is for fine-tuning.
    """

    def render(self, records: list[Record]) -> list[Rendered | RowError]:
        branches = [_chosen_and_rejected(record) for record in records]
        rendered = iter(super().render([branch for own in branches for branch in own]))
        results = [[next(rendered) for _ in own] for own in branches]
        return [
            _paired(*own, is_text="text" in record) if is_pair(record) else own[0]
            for record, own in zip(records, results, strict=True)
        ]


def _chosen_and_rejected(record: Any) -> list[Record]:
    if not is_pair(record):
        return [record]
    chosen: Any = {part: value for part, value in record.items() if part != "rejected"}
    return [chosen, chosen | {"text" if "text" in record else "messages": record["rejected"]}]


def _paired(*branches: Rendered | RowError, is_text: bool) -> Rendered | RowError:
    examples, remarks = [], list[str]()
    for branch in branches:
        if isinstance(branch, RowError):
            return branch
        if branch.cut_at is not None or (is_text and len(branch.examples) > 1):
            return RowError("too_long", "an answer is longer than data.max_length allows, and a pair is never cut")
        if len(branch.examples) > 1:
            return RowError("template", "an answer has several turns, and the chat template rewrites the earlier ones")
        examples += branch.examples
        remarks += branch.remarks
    chosen, rejected = examples
    if chosen.tokens == rejected.tokens:
        return RowError(IDENTICAL_PAIR, "the chosen and the rejected answer have the same tokens")
    if is_text:
        fork = shared_length(chosen.tokens, rejected.tokens)
        if not fork:
            return RowError("malformed", "the two texts have no first token in common, so they have no prompt")
        examples = [Example(each.tokens, [at >= fork for at in range(len(each.tokens))]) for each in examples]
    return Rendered(examples, None, tuple(dict.fromkeys(remarks)))
