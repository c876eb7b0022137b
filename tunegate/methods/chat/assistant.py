"""A tuned model that answers messages."""

from collections.abc import Callable
from typing import Any, Self

import torch
from peft import PeftModel
from transformers import GenerationConfig, TextStreamer

from tunegate.data.records import Message
from tunegate.data.templates.chat import ChatFormat
from tunegate.data.templates.template import RejectedError
from tunegate.errors import InputError
from tunegate.methods.scoring import ModelSpec
from tunegate.models.hardware import choose_device
from tunegate.models.loading import load_base


class Assistant:
    def __init__(self, model: Any, chat: ChatFormat, context_length: int) -> None:
        self.model, self.tokenizer = model, chat.template.tokenizer
        self._chat, self._context_length = chat, context_length

    @classmethod
    def load(cls, served: ModelSpec) -> Self:
        served = served.as_loaded()
        model: Any = load_base(served.base, choose_device())
        # Greedy, and with the stop tokens that the model was trained to write.
        model.generation_config = GenerationConfig.from_pretrained(served.rendering.tokenizer)
        if served.weights:
            model = PeftModel.from_pretrained(model, served.weights)
        return cls(model.eval(), ChatFormat.load(served.rendering), served.rendering.max_length)

    def answer(self, messages: list[Message], *, max_tokens: int, on_text: Callable[[str], None]) -> str:
        if token := self._chat.control_token.search(messages[-1]["content"]):
            raise InputError(f"The message contains the model's control token {token[0]}. Remove it.")
        try:
            [prompt] = self._chat.template.encode([self._chat.prompt({"messages": messages})])
        except RejectedError as error:
            raise InputError(f"The chat template rejects this conversation: {error}") from error
        if len(prompt) >= self._context_length:
            raise InputError(f"The conversation has {len(prompt)} tokens, and the model reads {self._context_length}.")
        tokens = torch.tensor([prompt], device=self.model.device)
        output = self.model.generate(
            input_ids=tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=min(max_tokens, self._context_length - len(prompt)),
            streamer=_Relay(self.tokenizer, on_text),
        )
        text: str = self.tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True)
        return text


class _Relay(TextStreamer):
    def __init__(self, tokenizer: Any, on_text: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._on_text = on_text

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._on_text(text)
