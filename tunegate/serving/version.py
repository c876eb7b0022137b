"""A version that is ready to answer, and its reply to one conversation, whatever computes that reply."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Literal

from tunegate.answers.base import FieldEvidence
from tunegate.answers.renaming import Renaming
from tunegate.answers.schemas import schema_fields
from tunegate.answers.spelling import dotted
from tunegate.config.schema import Pipeline
from tunegate.data.profile import system_prompt_of, without_system_prompt
from tunegate.methods.scoring import ModelSpec
from tunegate.personal_data import Masks
from tunegate.records import Chat, Message, with_system_prompt
from tunegate.registry.version import VersionFolder
from tunegate.serving.conversion import Conversion, conversion_by_label, fills_schemas, own_conversion
from tunegate.serving.protocol import Json, Output, Parts, Sampling

UnseenPrompt = Literal["used", "set_aside"]
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class ServedVersion(ABC):
    def __init__(self, pipeline: Pipeline, number: int, folder: VersionFolder, spec: ModelSpec) -> None:
        self.number = number
        self.name = f"{pipeline.name}@{number}"
        self.rename = Renaming(pipeline.data.rename)
        self.answers, self.profile = spec.answers.renamed(self.rename), folder.profile()
        form = self.answers.form
        self.fields = {dotted(path) for path, _ in schema_fields(form.schema)} if form else set()
        """The paths that its schema names. Other keys of an answer are data."""
        is_from_settings = self.profile.system_prompt == folder.report().system_prompt
        self._prompt_in_rows = None if is_from_settings else self.profile.system_prompt
        self.redacted, self._own_prompt = folder.report().redacted, folder.report().system_prompt
        self._sets_aside = spec.sets_aside_system_prompt or folder.report().traits.is_classifier

    async def try_out(self) -> None:
        """Warm up on one token, which checks the engine and puts the system prompt in its KV cache."""
        answer = self.answer({"messages": [Message(role="user", content="a")]}, Sampling(max_tokens=1, logprobs=True))
        await answer.complete()

    def answer(
        self,
        chat: Chat,
        options: Sampling,
        output: Output | None = None,
        *,
        ranked: bool = False,
        may_not_fit: bool = False,
    ) -> "Reply":
        """A reply that is not begun yet. With `ranked`, free text gets a `sureness` too.

        With `may_not_fit`, a schema that lacks one of the labels is refused only if that label is the answer.
        """
        asked, masks = self._masked(chat)
        own_prompt, is_seen, chat = (
            system_prompt_of(asked["messages"]),
            self.profile.has_seen(asked),
            self._with_own_prompt(asked),
        )
        if output and fills_schemas(self.answers):
            conversion = (conversion_by_label if may_not_fit and self.answers.labels else own_conversion)(
                self.answers, output, self.name
            )
            reply = self._reply(
                Chat(messages=chat["messages"]) if output.is_call else chat, options, None, ranked=ranked
            )
            reply.conversion = conversion
        else:
            reply = self._reply(chat, options, output, ranked=ranked)
        reply.masks = masks
        if not is_seen:
            reply.unseen_prompt = "set_aside" if self._sets_aside else "used"
            reply.set_aside = own_prompt if self._sets_aside else ""
        return reply

    def as_given(self, chat: Chat) -> tuple[Chat, Masks]:
        """The conversation as the model gets it, and as it is logged."""
        asked, masks = self._masked(chat)
        return self._with_own_prompt(asked), masks

    def _masked(self, chat: Chat) -> tuple[Chat, Masks]:
        masks = Masks.of(self.redacted, with_system_prompt(chat["messages"], self._prompt_in_rows), self._own_prompt)
        return {**chat, "messages": masks.mask(chat["messages"])}, masks

    def _with_own_prompt(self, chat: Chat) -> Chat:
        """A correction is trained as it is logged, so it needs the system prompt that the training rows have."""
        chat = without_system_prompt(chat) if self._sets_aside else chat
        return {**chat, "messages": with_system_prompt(chat["messages"], self._prompt_in_rows)}

    @abstractmethod
    def _reply(self, chat: Chat, options: Sampling, output: Output | None, *, ranked: bool) -> "Reply":
        """`output` is given only to a version that writes free text."""

    @abstractmethod
    def refuse_control_tokens(self, text: str, param: str) -> None: ...

    @abstractmethod
    def is_alive(self) -> bool: ...

    @abstractmethod
    async def unload(self) -> None: ...


class Reply(ABC):
    def __init__(self, version: ServedVersion, chat: Chat) -> None:
        self.version, self.model = version, version.name
        self.chat = chat
        """The conversation that the model is given."""
        self.unseen_prompt: UnseenPrompt | None = None
        """What became of the request's system prompt, if the version was not trained on it."""
        self.set_aside = ""
        """Its text, if the model is not given it."""
        self.parts = Parts()
        """The model's own answer."""
        self.masks = Masks((), {})
        self.conversion: Conversion | None = None
        self.sent = Parts()
        """What the client gets: that with its personal data restored, and then converted."""
        self.fallback_error: str | None = None
        """What has kept the fallback from answering, if this answer stands in for its."""
        self.log_probability: float | None = None
        """Of the whole answer, if that was written under the version's own constraint."""
        self.field_evidence: dict[str, FieldEvidence] = {}
        self.familiarity = 0.0

    @abstractmethod
    def stream(self) -> AsyncGenerator[Parts]:
        """What each step adds."""

    @abstractmethod
    def logprobs(self) -> list[Json]:
        """An entry in OpenAI's form for each token that has come since the last call."""

    @abstractmethod
    def token_counts(self) -> tuple[int, int]:
        """Of the prompt and of the answer."""

    async def steps(self) -> AsyncGenerator[Parts]:
        """What each step adds for the client. Only a whole answer can be restored or converted."""
        holds_back = self.conversion or self.masks
        async with aclosing(self.stream()) as own:
            async for parts in own:
                if not holds_back:
                    self.sent += parts
                    yield parts
        if holds_back:
            restored = Parts(**self.masks.restore(vars(self.parts)))
            self.sent = self.conversion(restored.content) if self.conversion and self.is_whole else restored
            yield self.sent

    async def complete(self) -> None:
        async with aclosing(self.steps()) as steps:
            async for _ in steps:
                pass

    @property
    def is_whole(self) -> bool:
        """Whether the model has ended the answer itself."""
        return True

    @property
    def finish_reason(self) -> str:
        return "tool_calls" if self.sent.calls else "stop"

    @property
    def confidence(self) -> float | None:
        """The chance that the answer is right. None for free text, and for an answer that was cut short."""
        if self.log_probability is None:
            return None
        return self.version.answers.confidence(self.parts.content, self.log_probability, self.familiarity)

    @property
    def field_confidence(self) -> dict[str, float]:
        return self.version.answers.field_confidences(self.field_evidence)

    @property
    def out_of_scope(self) -> bool | None:
        """None if the version has no measure of that."""
        calibration = self.version.answers.calibration
        return calibration.is_out_of_scope(self.familiarity) if calibration else None

    def sureness(self) -> float | None:
        """What the traffic log ranks answers by."""
        return self.confidence

    def judgement(self) -> Json:
        """The fields that a reply has besides OpenAI's."""
        own = {
            "confidence": self.confidence,
            "field_confidence": self.field_confidence or None,
            "out_of_scope": self.out_of_scope,
            "fallback_error": self.fallback_error,
        }
        return {name: value for name, value in own.items() if value is not None}

    def logged(self) -> Json:
        """The message in the form that the version is trained on."""
        return self.masks.mask((self.parts if fills_schemas(self.version.answers) else self.sent).message())


def logprob_entry(text: str, logprob: float | None) -> Json:
    spelt = None if "\ufffd" in text else list(text.encode())
    return {"token": text, "logprob": max(logprob or 0.0, _LOWEST_LOGPROB), "bytes": spelt}
