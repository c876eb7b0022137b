"""The settings that say how to train: those that every method has, and a class for each method with its own."""

import math
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator

from tunegate.config.metrics import MetricName
from tunegate.config.values import Count, Number, Positive, Section, Share, Text, listed, switch
from tunegate.wording import did_you_mean

Precision = Literal["auto", "fp32", "bf16"]
DpoLoss = Literal[
    "sigmoid", "sigmoid_norm", "ipo", "hinge", "apo_zero", "apo_down", "bco_pair", "nca_pair", "sppo_hard", "discopop",
    "sft", "robust", "exo_pair", "udpo",
]  # fmt: skip
"""All of TRL's but the two of AOT, which rank the pairs of a batch and so need all of it in one pass."""
_SMOOTHED_LOSSES = ("robust", "exo_pair", "udpo")
_BETA = "How tightly the model is held to its reference."
_WITHOUT_EFFECT_ON_WEIGHTS = {
    *("checkpoint_steps", "checkpoints_kept", "tensorboard", "samples"),
    *("micro_batch", "activation_checkpointing", "compile", "workers", "launcher", "fsdp"),
}
_USUAL_EPOCHS, _MOST_EPOCHS, _FEWEST_STEPS = 2, 5, 150  # docs/extraction.md has what the floor gains
SEARCHABLE = (
    *("learning_rate", "lora", "epochs", "max_steps", "batch_size", "warm_up", "final_rate", "weight_decay", "clip"),
    *("beta", "rollouts", "optimizer", "seed", "caption_dropout", "word_dropout"),
)
"""The keys that candidates may differ in. Others would change the rows, or the loss that they are compared by."""


class Lora(Section):
    rank: Count = Field(16, description="Rank of each layer's update.")
    alpha: Count = Field(32, description="The update is scaled by alpha / rank.")
    dropout: Share = Field(0.0, description="Above 0, examples are trained one by one.")


class EarlyStopping(Section):
    share: Share = Field(0.1, gt=0, description="Share of the training groups that is watched, not trained.")
    every_steps: Count | None = Field(None, description="Default: a tenth of the run, and at most an epoch.")
    patience: Count | None = Field(
        3, description="Evaluations without improvement before it stops. `null` never stops."
    )


class Noise(Section):
    levels: Literal["logit_normal", "uniform"] = Field("logit_normal", description="How noise levels are drawn.")
    shift: Number = Field(0.0, ge=-10, le=10, description="The mean of their logits. Above 0 favours heavy noise.")
    scale: Positive = Field(1.0, le=10, description="The standard deviation of their logits.")

    @model_validator(mode="after")
    def _has_logits(self) -> Self:
        if self.levels == "uniform" and (self.shift, self.scale) != (0, 1):
            raise ValueError("shift and scale apply to logit_normal levels")
        return self


class Samples(Section):
    every_steps: Count | None = Field(None, description="Steps between grids. Default: a fifth of the run.")
    prompts: Annotated[list[Text], BeforeValidator(listed)] = Field([], description="Default: some of the captions.")
    guidance: Number = Field(3.0, ge=1, description="How strongly a picture follows its prompt. 1 is no guidance.")
    steps: Count = Field(20, description="Denoising steps for a picture.")


class Train(Section):
    """The keys of every method. The properties are for code that works with any method."""

    epochs: Positive = Field(2.0, description="Passes over the training rows. May be a fraction.")
    max_steps: Count | None = Field(None, description="Cap on optimizer steps.")
    max_seconds: Positive | None = Field(None, description="Budget for optimizer steps. The rate anneals to meet it.")
    batch_size: Count = Field(8, description="Rows per optimizer step.")
    learning_rate: Positive | Literal["auto"] = Field(
        "auto", description="`auto` follows from the method and the width."
    )
    warm_up: Share = Field(0.1, description="Share of the run in which the rate rises to its peak.")
    final_rate: Number = Field(0.0, ge=0, le=1, description="Share of the peak that the rate falls to.")
    weight_decay: Number = Field(0.0, ge=0, description="AdamW's, on the weight matrices.")
    clip: Positive | None = Field(1.0, description="The largest norm of a step's gradient. `null` allows any.")
    candidates: list[dict[str, Any]] | None = Field(
        None, min_length=2, max_length=64, description="Settings of `train` to try. The best goes to the gate."
    )
    early_stopping: Annotated[EarlyStopping | None, BeforeValidator(switch)] = Field(
        None, description="Keep the step that does best on rows set aside, and stop when that no longer improves."
    )
    checkpoint_steps: Count | None = Field(None, description="Steps between checkpoints. Default: every 5 minutes.")
    checkpoints_kept: Count = Field(2, description="How many of the latest checkpoints stay while the run lasts.")
    tensorboard: bool = Field(False, description="Mirror the metrics for `tensorboard --logdir .tunegate/tensorboard`.")
    seed: int = Field(42, ge=0, lt=2**32, description="Seeds the first weights and the order of rows.")
    precision: Precision = Field("auto", description="Of the computation. `auto` follows from the hardware.")
    gradients: Literal["fp32", "bf16"] = Field(
        "fp32", description="The precision that a full model's gradients are kept in."
    )
    saved_precision: Literal["fp32", "bf16"] = Field(
        "fp32", description="Of a full model, as it is judged and shipped."
    )
    optimizer: Literal["adamw", "adamw_8bit"] = Field("adamw", description="The second keeps its moments in 8 bits.")
    compile: bool = Field(False, description="Use torch.compile.")
    workers: Count = Field(1, description="Processes that share each step, with a GPU each if there are any.")
    launcher: Literal["torchrun", "ray"] = Field("torchrun", description="Where the workers run: here, or on Ray.")

    @field_validator("candidates")
    @classmethod
    def _typed(cls, candidates: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
        """Each value as its key's type, so that its spelling has no part in the fingerprint."""
        for key in (key for own in candidates or [] for key in own if key not in SEARCHABLE):
            hint = did_you_mean(key, SEARCHABLE) if key not in cls.model_fields else ""
            raise ValueError(f'a candidate cannot set "{key}".{hint} It may set {", ".join(SEARCHABLE)}')
        for number, own in enumerate(candidates or [], 1):
            if foreign := sorted(own.keys() - cls.model_fields.keys()):
                raise ValueError(f"number {number} sets {foreign[0]}, which has no effect on this method")
        return candidates and [cls.model_validate(own).model_dump(exclude_unset=True) for own in candidates]

    def with_changes(self, candidate: dict[str, Any]) -> Self:
        """The settings under which one of `candidates` trains."""
        own, lora = self.model_dump(), candidate.get("lora")
        merged = {"lora": own["lora"] | lora} if own.get("lora") and lora is not None else {}
        return self.model_validate(own | candidate | merged)

    def fingerprinted(self) -> dict[str, Any]:
        """The settings that shape the weights. Defaults are left out, so that a release can add a key."""
        return self.model_dump(exclude=_WITHOUT_EFFECT_ON_WEIGHTS, exclude_defaults=True)

    def passes(self, epoch_steps: int) -> float:
        """The number of epochs, if one has this many steps."""
        return self.epochs

    @property
    def adapter(self) -> Lora | None:
        return None

    @property
    def trains_all_weights(self) -> bool:
        return self.adapter is None

    @property
    def is_sharded(self) -> bool:
        return False

    @property
    def replay_ratio(self) -> float | None:
        return None

    @property
    def reward_metric(self) -> str | None:
        return None

    @property
    def kl_weight(self) -> float | None:
        """`beta`, if the method has a reference."""
        return None


class ChatTrain(Train):
    lora: Annotated[Lora | None, BeforeValidator(switch)] = Field(
        Lora(), description="Train an adapter. `false` trains all weights, or under classify only the head."
    )

    @property
    def adapter(self) -> Lora | None:
        return self.lora


class _Shardable(ChatTrain):
    fsdp: bool = Field(False, description="Each worker holds only a part of the frozen model.")

    @model_validator(mode="after")
    def _has_workers_to_shard_over(self) -> Self:
        if self.fsdp and self.workers == 1:
            raise ValueError("fsdp needs 2 or more workers")
        return self

    @property
    def is_sharded(self) -> bool:
        return self.fsdp


class _Replayable(ChatTrain):
    replay: Number | None = Field(
        None, ge=0, le=1000, description="Continue the champion on its new rows, and this many old rows for each."
    )

    @property
    def replay_ratio(self) -> float | None:
        return self.replay


class _WithReference(ChatTrain):
    beta: Positive = Field(description=_BETA)

    def fingerprinted(self) -> dict[str, Any]:
        return super().fingerprinted() | {"beta": self.beta}

    @property
    def kl_weight(self) -> float | None:
        return self.beta


class SftTrain(_Shardable, _Replayable):
    epochs: Positive | Literal["auto"] = Field(  # type: ignore[assignment]
        "auto",
        description=f"Passes over the training rows. May be a fraction. `auto` is {_USUAL_EPOCHS}, and on small data "
        f"up to {_MOST_EPOCHS}, to reach {_FEWEST_STEPS} steps.",
    )

    def passes(self, epoch_steps: int) -> float:
        """A replay continues a trained model, which needs no floor on its steps."""
        if self.epochs != "auto":
            return self.epochs
        if self.replay is not None:
            return _USUAL_EPOCHS
        return min(max(_USUAL_EPOCHS, math.ceil(_FEWEST_STEPS / epoch_steps)), _MOST_EPOCHS)


class DpoTrain(_Shardable, _Replayable, _WithReference):
    beta: Positive = Field(0.1, description=_BETA)
    loss: DpoLoss = Field("sigmoid", description="One of TRL's loss types. `sigmoid` is plain DPO, and the fastest.")
    label_smoothing: Number = Field(
        0.0, ge=0, lt=0.5, description="The share of wrongly ranked pairs, for `robust`, `exo_pair` and `udpo`."
    )

    @model_validator(mode="after")
    def _smooths_if_the_loss_does(self) -> Self:
        if (self.loss in _SMOOTHED_LOSSES) != bool(self.label_smoothing):
            raise ValueError(f"label_smoothing goes with the losses {', '.join(_SMOOTHED_LOSSES)}, and they need it")
        return self


class KtoTrain(_Shardable, _WithReference):
    beta: Positive = Field(1.0, description=_BETA)

    @field_validator("batch_size")
    @classmethod
    def _has_rows_to_compare(cls, size: int) -> int:
        if size < 2:
            raise ValueError("kto compares the rows of a batch, so it takes 2 or more")
        return size


class GrpoTrain(_WithReference):
    beta: Positive = Field(0.04, description=_BETA)
    reward: MetricName | None = Field(
        None, description="A metric of answers, a scorer or `judge`. Default: the gate's."
    )
    rollouts: Count = Field(8, ge=2, le=256, description="Answers that are sampled for each prompt.")
    max_new_tokens: Count | None = Field(
        None, description="Cap on a rollout. Default: the gate's, or 256 for a reward that needs no expected answer."
    )

    @property
    def reward_metric(self) -> str | None:
        return self.reward


class ClassifyTrain(Train):
    lora: Annotated[Lora | None, BeforeValidator(switch)] = Field(None, description="Tune the encoder too.")
    batch_size: Count = Field(32, description="Rows per optimizer step.")

    @model_validator(mode="after")
    def _has_steps_to_choose_among(self) -> Self:
        if not self.lora and (self.candidates or self.early_stopping):
            raise ValueError("a frozen encoder takes no steps, so candidates and early_stopping need lora: true")
        return self

    def fingerprinted(self) -> dict[str, Any]:
        return super().fingerprinted() if self.lora else {}

    def without_effect(self) -> list[str]:
        """The keys that are set, and apply only to the steps that tune an encoder."""
        return [] if self.lora else sorted(super().fingerprinted())

    @property
    def adapter(self) -> Lora | None:
        return self.lora

    @property
    def trains_all_weights(self) -> bool:
        return False


class PretrainTrain(Train):
    micro_batch: Count | None = Field(None, description="Cap on the examples in one pass. Default: what fits.")
    activation_checkpointing: bool | None = Field(
        None, description="Recompute each block in the backward pass. Default: if an example would not fit otherwise."
    )


class DiffusionTrain(PretrainTrain):
    noise: Noise = Noise()
    caption_dropout: Share = Field(0.1, description="Share of pictures trained without a caption, for guidance.")
    word_dropout: Share = Field(0.0, description="Share of the words that are left out of a caption.")
    samples: Annotated[Samples | None, BeforeValidator(switch)] = Field(
        Samples(), description="A grid of pictures goes to MLflow at intervals. `false` draws none."
    )


AnyTrain = SftTrain | DpoTrain | KtoTrain | GrpoTrain | ClassifyTrain | PretrainTrain | DiffusionTrain


def train_settings(kind: type[AnyTrain], written: Any) -> AnyTrain:
    """Another method's key may stand at its default, as in a `defaults` section that all pipelines share."""
    if isinstance(written, dict):
        written = {
            key: value for key, value in written.items() if key in kind.model_fields or not _is_default(key, value)
        }
    return kind.model_validate(written)


def _is_default(key: str, value: Any) -> bool:
    if key == "beta":  # which has no default that the methods share
        return value is None
    for kind in get_args(AnyTrain):
        with suppress(ValidationError):
            if key in kind.model_fields and (value is None or kind.model_validate({key: value}) == kind()):
                return True
    return False
