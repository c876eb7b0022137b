"""What the settings, the data steps and the gate have to know of each method."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from tunegate.config.data import Data
from tunegate.config.models import Model

LIKELIHOODS = ("loss", "bits_per_byte", "preference_accuracy", "chosen_loss")
"""The metrics that come from reading a record. All others come from writing an answer."""
Reads = Literal["chats", "pairs", "documents", "pictures"]


@dataclass(frozen=True)
class Traits:
    reads: Reads
    """The kind of record. A pair's scores are relative to where training began."""
    row_scores: tuple[str, ...]
    """The likelihood metrics that are computed for every model on every row."""
    keys: frozenset[str]
    """The keys that this method takes, among the keys that not every method takes."""
    defaults: Callable[[Model, Data], dict[str, Any]] = lambda model, data: {}
    is_full_model: bool = False
    """Whether a version is a full model, and not an adapter."""

    @property
    def pairs(self) -> bool:
        return self.reads == "pairs"

    @property
    def foreign_keys(self) -> list[str]:
        return sorted({key for other in METHODS.values() for key in other.keys} - self.keys)

    def can_follow(self, other: "Traits") -> bool:
        """An adapter goes on any language model. Training all weights needs a model of its own kind."""
        return other.is_full_model and other.reads == self.reads if self.is_full_model else other.reads != "pictures"

    def require_metrics(self, metrics: Iterable[str]) -> None:
        gives_answers = "gate.max_new_tokens" in self.keys
        for metric in metrics:
            if metric not in self.row_scores and (metric in LIKELIHOODS or not gives_answers):
                raise ValueError(f"{metric} is a metric of another method")


def _keys(**sections: str) -> frozenset[str]:
    return frozenset(f"{section}.{key}" for section, keys in sections.items() for key in keys.split())


def _pretraining_defaults(model: Model, data: Data) -> dict[str, Any]:
    knows_text = not data.vocab_size or model.tokenizer or not model.design
    watching = {"share": 0.03, "patience": None}
    return {
        "split": {"max_groups": 1000},
        "train": {"batch_size": 32, "final_rate": 0.1, "weight_decay": 0.1, "early_stopping": watching},
        "gate": {"metric": "bits_per_byte" if knows_text else "loss"},
    }


_ADAPTER = _keys(
    model="quantization chat_template trust_remote_code",
    data="system_prompt max_length",
    train="lora fsdp replay",
    gate="max_new_tokens",
    publish="gguf converter tolerance",
)
_FULL_MODEL = _keys(
    model="preset width layers heads context", train="gradients saved_precision micro_batch activation_checkpointing"
)

METHODS = {
    "sft": Traits("chats", ("loss", "loss_per_byte"), _ADAPTER),
    "dpo": Traits(
        "pairs",
        ("loss", "preference_accuracy", "chosen_loss"),
        _ADAPTER | _keys(train="beta", gate="likelihood_drop"),
        defaults=lambda model, data: {"train": {"beta": 0.1}, "gate": {"likelihood_drop": 0.5}},
    ),
    "pretrain": Traits(
        "documents",
        ("bits_per_byte", "loss", "loss_per_byte"),
        _FULL_MODEL
        | _keys(model="kv_heads dropout vocab_size tokenizer", data="vocab_size token_type")
        | _keys(publish="gguf converter tolerance"),
        defaults=_pretraining_defaults,
        is_full_model=True,
    ),
    "diffusion": Traits(
        "pictures",
        ("loss",),
        _FULL_MODEL
        | _keys(model="patch text_encoder vae", data="resolution min_size max_size")
        | _keys(train="noise caption_dropout word_dropout samples"),
        defaults=lambda model, data: {
            "split": {"max_groups": 1000},
            "train": {"batch_size": 32, "final_rate": 0.1},
            "gate": {"retention": 0.01},
        },
        is_full_model=True,
    ),
}
