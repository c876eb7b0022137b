"""What the settings, the data steps and the gate have to know of each method."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from tunegate.config.metrics import LIKELIHOODS, needs_expected_answer
from tunegate.config.training import (
    AnyTrain,
    ClassifyTrain,
    DiffusionTrain,
    DpoTrain,
    GrpoTrain,
    KtoTrain,
    PretrainTrain,
    SftTrain,
)

Reads = Literal["chats", "pairs", "marks", "prompts", "documents", "pictures"]
DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_FREE_ANSWER_TOKENS = 256


@dataclass(frozen=True)
class Traits:
    reads: Reads
    """The kind of record."""
    row_scores: tuple[str, ...]
    """The likelihood metrics that are computed for every model on every row."""
    train: type[AnyTrain]
    """The class of its `train` section."""
    keys: frozenset[str]
    """The keys of the other sections that it takes, among those that not every method takes."""
    defaults: Callable[[Any], dict[str, Any]] = lambda settings: {}
    """The method's own defaults, given the settings as they were written."""
    has_relative_scores: bool = False
    """Whether a model's loss is relative to that of the reference, the model where training began."""
    guards: tuple[dict[str, Any], ...] = ()
    """Checks that hold besides the user's. One of the user's on the same metric and rows takes a guard's place."""
    is_classifier: bool = False
    """Whether a version chooses its answer without generating tokens."""

    @property
    def is_chat(self) -> bool:
        """Whether a version answers messages. Only such a version can be an adapter."""
        return self.reads not in ("documents", "pictures")

    @property
    def writes_answers(self) -> bool:
        """Whether a version is a language model with a chat template."""
        return self.is_chat and not self.is_classifier

    @property
    def pairs(self) -> bool:
        return self.reads == "pairs"

    @property
    def marks(self) -> bool:
        return self.reads == "marks"

    @property
    def foreign_keys(self) -> list[str]:
        return sorted({key for other in METHODS.values() for key in other.keys} - self.keys)

    def takes(self, section: str, key: str | None = None) -> bool:
        if section == "train" and key:
            return key in self.train.model_fields
        return f"{section}.{key}" not in self.foreign_keys

    def can_follow(self, other: "Traits") -> bool:
        """Whether this method can start from a model that the `other` method made.

        Any language model can learn to chat. The other methods need a model of their own kind.
        """
        if self.is_classifier or other.is_classifier:
            return False
        return other.reads != "pictures" if self.is_chat else other.reads == self.reads

    def require_metrics(self, metrics: Iterable[str]) -> None:
        for metric in metrics:
            if metric not in self.row_scores and (metric in LIKELIHOODS or not self.is_chat):
                raise ValueError(f"{metric} is a metric of another method")


def _keys(**sections: str) -> frozenset[str]:
    return frozenset(f"{section}.{key}" for section, keys in sections.items() for key in keys.split())


def _grpo_defaults(settings: Any) -> dict[str, Any]:
    """GRPO's defaults: the reward and the gate's metric default to each other, as do their `max_new_tokens`."""
    train, gate = settings.train, settings.gate
    reward = train.reward or (None if gate.metric in LIKELIHOODS else gate.metric)
    usual = _FREE_ANSWER_TOKENS if reward and not needs_expected_answer(reward) else None
    limit = train.max_new_tokens or gate.max_new_tokens or usual
    return {
        "train": _given(reward=reward, max_new_tokens=limit),
        "gate": {"retention": None} | _given(metric=reward, max_new_tokens=limit),
    }


def _given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _pretraining_defaults(settings: Any) -> dict[str, Any]:
    knows_text = not settings.data.vocab_size or settings.model.tokenizer or not settings.model.design
    watching = {"share": 0.03, "patience": None}
    return {
        "split": {"max_groups": 1000},
        "train": {"batch_size": 32, "final_rate": 0.1, "weight_decay": 0.1, "early_stopping": watching},
        "gate": {"metric": "bits_per_byte" if knows_text else "loss"},
    }


_CHAT = _keys(
    model="quantization chat_template trust_remote_code",
    data="system_prompt max_length redact",
    gate="max_new_tokens judge",
    publish="gguf converter tolerance",
)
_FROM_SCRATCH = _keys(model="preset width layers heads context")

METHODS = {
    "sft": Traits("chats", ("loss", "loss_per_byte"), SftTrain, _CHAT | _keys(data="teacher answers schema")),
    "dpo": Traits(
        "pairs",
        ("loss", "preference_accuracy", "chosen_loss"),
        DpoTrain,
        _CHAT | _keys(gate="likelihood_drop"),
        has_relative_scores=True,
        defaults=lambda settings: {"gate": {"likelihood_drop": 0.5}},
    ),
    "kto": Traits(
        "marks",
        ("loss", "preference_accuracy", "chosen_loss"),
        KtoTrain,
        _CHAT | _keys(gate="likelihood_drop"),
        has_relative_scores=True,
        defaults=lambda settings: {"gate": {"likelihood_drop": 0.05, "retention": 0.0}},
    ),
    "grpo": Traits(
        "prompts",
        ("loss", "loss_per_byte"),
        GrpoTrain,
        _CHAT | _keys(data="teacher answers schema"),
        defaults=_grpo_defaults,
        guards=({"metric": "stop_rate", "max_regression": 0.1},),
    ),
    "classify": Traits(
        "chats",
        ("loss", "loss_per_byte"),
        ClassifyTrain,
        _keys(model="prefix trust_remote_code", data="system_prompt teacher answers redact"),
        defaults=lambda settings: {"model": {"id": DEFAULT_ENCODER}},
        is_classifier=True,
    ),
    "pretrain": Traits(
        "documents",
        ("bits_per_byte", "loss", "loss_per_byte"),
        PretrainTrain,
        _FROM_SCRATCH
        | _keys(model="kv_heads dropout vocab_size tokenizer", data="vocab_size token_type")
        | _keys(publish="gguf converter tolerance"),
        defaults=_pretraining_defaults,
    ),
    "diffusion": Traits(
        "pictures",
        ("loss",),
        DiffusionTrain,
        _FROM_SCRATCH | _keys(model="patch text_encoder vae", data="resolution min_size max_size"),
        defaults=lambda settings: {
            "split": {"max_groups": 1000},
            "train": {"batch_size": 32, "final_rate": 0.1},
            "gate": {"retention": 0.01},
        },
    ),
}
