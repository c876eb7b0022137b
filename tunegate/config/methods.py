"""What the settings, the data steps and the gate have to know of each method."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

LIKELIHOODS = ("loss", "bits_per_byte", "preference_accuracy", "chosen_loss")
"""The metrics that come from reading a record. All others come from writing an answer."""
JUDGE = "judge"
OF_THE_ANSWER_ALONE = (JUDGE, "json_valid", "stop_rate")
Reads = Literal["chats", "pairs", "marks", "prompts", "documents", "pictures"]
_FREE_ANSWER_TOKENS = 256


def needs_generation(metrics: Iterable[str]) -> bool:
    """Whether a model must write answers to be scored on these metrics."""
    return any(metric not in LIKELIHOODS for metric in metrics)


def needs_expected_answer(metric: str) -> bool:
    """A scorer may do without one."""
    return ":" not in metric and metric not in OF_THE_ANSWER_ALONE


@dataclass(frozen=True)
class Traits:
    reads: Reads
    """The kind of record."""
    row_scores: tuple[str, ...]
    """The likelihood metrics that are computed for every model on every row."""
    keys: frozenset[str]
    """The keys that this method takes, among the keys that not every method takes."""
    defaults: Callable[[Any], dict[str, Any]] = lambda settings: {}
    """The method's own defaults, given the settings as they were written."""
    guards: tuple[dict[str, Any], ...] = ()
    """Checks that hold besides the user's. One of the user's on the same metric and rows takes a guard's place."""

    @property
    def is_chat(self) -> bool:
        """Whether a version answers messages. Only such a version can be an adapter."""
        return self.reads not in ("documents", "pictures")

    @property
    def pairs(self) -> bool:
        return self.reads == "pairs"

    @property
    def marks(self) -> bool:
        return self.reads == "marks"

    @property
    def has_relative_scores(self) -> bool:
        """Whether a model's loss is relative to that of the model where training began."""
        return self.pairs or self.marks

    @property
    def foreign_keys(self) -> list[str]:
        return sorted({key for other in METHODS.values() for key in other.keys} - self.keys)

    def can_follow(self, other: "Traits") -> bool:
        """Any language model can learn to chat. The other methods need a model of their own kind."""
        return other.reads != "pictures" if self.is_chat else other.reads == self.reads

    def require_metrics(self, metrics: Iterable[str]) -> None:
        for metric in metrics:
            if metric not in self.row_scores and (metric in LIKELIHOODS or not self.is_chat):
                raise ValueError(f"{metric} is a metric of another method")


def _keys(**sections: str) -> frozenset[str]:
    return frozenset(f"{section}.{key}" for section, keys in sections.items() for key in keys.split())


def _grpo_defaults(settings: Any) -> dict[str, Any]:
    """The reward and the gate's metric stand in for each other, and so do their limits on an answer."""
    train, gate = settings.train, settings.gate
    reward = train.reward or (None if gate.metric in LIKELIHOODS else gate.metric)
    usual = _FREE_ANSWER_TOKENS if reward and not needs_expected_answer(reward) else None
    limit = train.max_new_tokens or gate.max_new_tokens or usual
    return {
        "train": {"beta": 0.04} | _given(reward=reward, max_new_tokens=limit),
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
    data="system_prompt max_length",
    train="lora",
    gate="max_new_tokens judge",
    publish="gguf converter tolerance",
)
_FROM_SCRATCH = _keys(model="preset width layers heads context", train="micro_batch activation_checkpointing")

METHODS = {
    "sft": Traits("chats", ("loss", "loss_per_byte"), _CHAT | _keys(data="teacher", train="fsdp replay")),
    "dpo": Traits(
        "pairs",
        ("loss", "preference_accuracy", "chosen_loss"),
        _CHAT | _keys(train="beta fsdp replay", gate="likelihood_drop"),
        defaults=lambda settings: {"train": {"beta": 0.1}, "gate": {"likelihood_drop": 0.5}},
    ),
    "kto": Traits(
        "marks",
        ("loss", "preference_accuracy", "chosen_loss"),
        _CHAT | _keys(train="beta fsdp", gate="likelihood_drop"),
        defaults=lambda settings: {"train": {"beta": 1.0}, "gate": {"likelihood_drop": 0.05, "retention": 0.0}},
    ),
    "grpo": Traits(
        "prompts",
        ("loss", "loss_per_byte"),
        _CHAT | _keys(data="teacher", train="beta reward rollouts max_new_tokens"),
        defaults=_grpo_defaults,
        guards=({"metric": "stop_rate", "max_regression": 0.1},),
    ),
    "pretrain": Traits(
        "documents",
        ("bits_per_byte", "loss", "loss_per_byte"),
        _FROM_SCRATCH
        | _keys(model="kv_heads dropout vocab_size tokenizer", data="vocab_size token_type")
        | _keys(publish="gguf converter tolerance"),
        defaults=_pretraining_defaults,
    ),
    "diffusion": Traits(
        "pictures",
        ("loss",),
        _FROM_SCRATCH
        | _keys(model="patch text_encoder vae", data="resolution min_size max_size")
        | _keys(train="noise caption_dropout word_dropout samples"),
        defaults=lambda settings: {
            "split": {"max_groups": 1000},
            "train": {"batch_size": 32, "final_rate": 0.1},
            "gate": {"retention": 0.01},
        },
    ),
}
