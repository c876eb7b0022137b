"""The settings that say how to train."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tunegate.config.values import Count, Number, Positive, Section, Share, Text, listed, switch

Precision = Literal["auto", "fp32", "bf16"]


class Lora(Section):
    rank: Count = Field(16, description="Rank of each layer's update.")
    alpha: Count = Field(32, description="The update is scaled by alpha / rank.")
    dropout: Share = Field(0.0, description="Above 0, examples are trained one by one.")


class EarlyStopping(Section):
    share: Share = Field(0.1, gt=0, description="Share of the training groups that is watched, not trained.")
    every_steps: Count | None = Field(None, description="Default: a tenth of the run, and at most an epoch.")
    patience: Count | None = Field(3, description="Looks without a new best before it stops. `null` never stops.")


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
    epochs: Positive = Field(2.0, description="Passes over the training rows. May be a fraction.")
    max_steps: Count | None = Field(None, description="Cap on optimizer steps.")
    max_seconds: Positive | None = Field(None, description="Budget for optimizer steps. The rate anneals to meet it.")
    replay: Number | None = Field(
        None, ge=0, le=1000, description="Continue the champion on its new rows, and this many old rows for each."
    )
    batch_size: Count = Field(8, description="Rows per optimizer step.")
    learning_rate: Positive | Literal["auto"] = Field("auto", description="`auto` follows from the model's width.")
    warm_up: Share = Field(0.1, description="Share of the run in which the rate rises to its peak.")
    final_rate: Number = Field(0.0, ge=0, le=1, description="Share of the peak that the rate falls to.")
    weight_decay: Number = Field(0.0, ge=0, description="AdamW's, on the weight matrices.")
    clip: Positive | None = Field(1.0, description="The largest norm of a step's gradient. `null` allows any.")
    beta: Positive | None = Field(None, description="How tightly the model is held to its reference.")
    lora: Lora = Lora()
    noise: Noise = Noise()
    caption_dropout: Share = Field(0.1, description="Share of pictures trained without a caption, for guidance.")
    word_dropout: Share = Field(0.0, description="Share of the words that are left out of a caption.")
    samples: Annotated[Samples | None, BeforeValidator(switch)] = Field(
        Samples(), description="A grid of pictures goes to MLflow at intervals. `false` draws none."
    )
    early_stopping: Annotated[EarlyStopping | None, BeforeValidator(switch)] = Field(
        None, description="Keep the step with the lowest loss on rows set aside, and stop when that no longer falls."
    )
    checkpoint_steps: Count | None = Field(None, description="Steps between checkpoints. Default: every 5 minutes.")
    checkpoints_kept: Count = Field(2, description="How many of the latest checkpoints stay while the run lasts.")
    tensorboard: bool = Field(False, description="Mirror the metrics for `tensorboard --logdir .tunegate/tensorboard`.")
    seed: int = Field(42, ge=0, lt=2**32, description="Seeds the first weights and the order of rows.")
    precision: Precision = Field("auto", description="Of the computation. `auto` follows from the hardware.")
    gradients: Literal["fp32", "bf16"] = Field("fp32", description="The precision that gradients are kept in.")
    saved_precision: Literal["fp32", "bf16"] = Field("fp32", description="Of the weights that are judged and shipped.")
    optimizer: Literal["adamw", "adamw_8bit"] = Field("adamw", description="The second keeps its moments in 8 bits.")
    micro_batch: Count | None = Field(None, description="Cap on the examples in one pass. Default: what fits.")
    activation_checkpointing: bool | None = Field(
        None, description="Recompute each block in the backward pass. Default: if an example would not fit otherwise."
    )
    compile: bool = Field(False, description="Use torch.compile.")
    workers: Count = Field(1, description="Processes that share each step, with a GPU each if there are any.")
    launcher: Literal["torchrun", "ray"] = Field("torchrun", description="Where the workers run: here, or on Ray.")
    fsdp: bool = Field(False, description="Each worker holds only a part of the frozen model.")

    @model_validator(mode="after")
    def _has_workers_to_shard_over(self) -> Self:
        if self.fsdp and self.workers == 1:
            raise ValueError("fsdp needs 2 or more workers")
        return self


WITHOUT_EFFECT_ON_WEIGHTS = {
    *("checkpoint_steps", "checkpoints_kept", "tensorboard", "samples"),
    *("micro_batch", "activation_checkpointing", "compile", "workers", "launcher", "fsdp"),
}
