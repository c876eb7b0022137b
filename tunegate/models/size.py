"""Counts a model's dimensions on a copy on the meta device, which allocates no weights."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tunegate.errors import InputError, brief


@dataclass(frozen=True)
class Size:
    parameters: int
    linear_parameters: int
    """The parameters that nf4 quantizes. The experts of a mixture are not among them."""
    linear_features: int
    """Inputs plus outputs, summed over the linear layers and the experts that one token goes through."""
    fused_features: int
    """The features of one token that the fused path saves for its backward pass, summed over the layers."""
    recurrent_widths: tuple[int, ...]
    """The output features of each recurrent layer."""
    adapter_parameters: int
    """The adapter's parameters for each unit of rank."""
    expert_parameters: int
    adapts_experts: bool
    layers: int
    width: int
    widest: int
    """The most features that a linear layer takes or gives."""
    largest_weight: int
    """The parameters of the largest linear layer."""
    heads: int
    query_width: int
    key_width: int
    mask_kinds: int
    """2 if some layers have a sliding window and others have none."""
    has_eager_attention: bool
    vocabulary: int

    @classmethod
    def of(cls, config: PreTrainedConfig, trust_remote_code: bool = False) -> Self:
        try:
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
        except ValueError as error:
            raise InputError(f"model: {config.name_or_path} is not a causal language model: {brief(error)}") from error
        head = model.get_output_embeddings()
        text = config.get_text_config()
        linear = _linear_weights(model, head)
        decoder = model.get_decoder()  # of a multimodal model, only this computes
        used = _linear_weights(decoder, head)
        others = (m for m in model.modules() if not isinstance(m, torch.nn.Conv1d))
        experts = [weight for m in others for weight in m.parameters(recurse=False) if weight.ndim == 3]
        modules = dict(decoder.named_modules())
        keys = [m.weight.shape[0] for name, m in modules.items() if name.endswith(".k_proj")]
        queries = [m.weight.shape[1] for name, m in modules.items() if name.endswith(".o_proj")]
        layers, width, query_width = text.num_hidden_layers, text.hidden_size, max(queries, default=text.hidden_size)
        # Beside the linear layers' outputs, the fused path saves attention's, and the input of any third norm or more.
        further_norms = max(0, sum(name.endswith("norm") for name in modules) - 2 * layers)
        unprojected = layers * query_width + further_norms * max(width, query_width)
        parts = (dict(m.named_parameters()) for m in model.modules() if hasattr(m, "A_log"))
        recurrent = tuple(own["out_proj.weight"].shape[1] for own in parts if "out_proj.weight" in own)
        features, parameters = sum(sum(weight.shape) for weight in used), sum(w.numel() for w in model.parameters())
        top_k = _most(text, "num_experts_per_tok") if experts else 0
        routed = top_k * sum(sum(weight.shape[1:]) for weight in experts)
        adapter, adapts_experts = _adapter_of_a_mixture(model) if experts else (features, False)
        return cls(
            parameters=parameters,
            linear_parameters=sum(weight.numel() for weight in linear),
            linear_features=features + routed,
            fused_features=sum(len(weight) for weight in used) + unprojected,
            recurrent_widths=recurrent,
            adapter_parameters=adapter,
            expert_parameters=sum(weight.numel() for weight in experts),
            adapts_experts=adapts_experts,
            layers=layers,
            width=width,
            widest=max([width, routed // layers, *(max(weight.shape) for weight in used)]),
            largest_weight=max((weight.numel() for weight in linear), default=0),
            heads=_most(text, "num_attention_heads"),
            query_width=query_width,
            key_width=max(keys, default=width),
            mask_kinds=2
            if {"sliding_attention", "full_attention"} <= set(getattr(text, "layer_types", None) or ())
            else 1,
            has_eager_attention=bool(
                model.config._attn_implementation == "eager" or getattr(text, "attn_logit_softcapping", None)
            ),
            vocabulary=text.vocab_size,
        )


def _linear_weights(part: torch.nn.Module, head: torch.nn.Module) -> list[torch.Tensor]:
    return [m.weight for m in part.modules() if isinstance(m, torch.nn.Linear | Conv1D) and m is not head]


def _most(config: PreTrainedConfig, setting: str) -> int:
    """The highest value of a setting that may be missing, or vary by layer."""
    return int(np.max(getattr(config, setting, None) or 1))


def _adapter_of_a_mixture(model: PreTrainedModel) -> tuple[int, bool]:
    """The adapter's size at rank 1, and whether it covers the experts. peft adapts those in some architectures only."""
    from peft import LoraConfig, get_peft_model

    with torch.device("meta"):
        tuned: Any = get_peft_model(model, LoraConfig(target_modules="all-linear", r=1), low_cpu_mem_usage=True)
    return tuned.get_nb_trainable_parameters()[0], bool(tuned.active_peft_config.target_parameters)
