"""What sets each family's layer apart from Llama's, for the fused decoder. A new family is a line here."""

from dataclasses import dataclass, replace
from typing import Literal

from transformers import PreTrainedConfig

Activation = Literal["swiglu", "geglu"]
_ACTIVATIONS: dict[str, Activation] = {"silu": "swiglu", "gelu_pytorch_tanh": "geglu"}


@dataclass(frozen=True)
class Family:
    """Names are those of the stock layer's modules. A mixer is attention, a convolution or a recurrence."""

    around_mixer: tuple[str, str | None] = ("input_layernorm", None)
    """The norms before and after the mixer."""
    around_mlp: tuple[str, str | None] = ("post_attention_layernorm", None)
    mlp: tuple[str, str, str] = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
    attention_output: str = "o_proj"
    head_norms: tuple[str, str] | None = None
    """The QK-norm modules, which normalize each head's query and key."""
    gates_attention: bool = False
    """Whether each head's query comes with a gate for the head's output."""
    caps_attention: bool = False
    rope_by_layer_type: bool = False
    final_norm: str = "norm"
    norm_offset: float = 0.0
    """The constant that RMSNorm adds to its stored weight. Gemma, for example, scales by 1 + weight."""


_LLAMA, _QWEN3 = Family(), Family(head_norms=("q_norm", "k_norm"))
_GEMMA2 = Family(
    around_mixer=("input_layernorm", "post_attention_layernorm"),
    around_mlp=("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    caps_attention=True,
    norm_offset=1,
)
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _QWEN3,
    "qwen3_5_text": replace(_QWEN3, gates_attention=True, norm_offset=1),
    "gemma": Family(norm_offset=1),
    "gemma2": _GEMMA2,
    "gemma3_text": replace(_GEMMA2, head_norms=_QWEN3.head_norms, caps_attention=False, rope_by_layer_type=True),
    "lfm2": Family(
        around_mixer=("operator_norm", None),
        around_mlp=("ffn_norm", None),
        mlp=("feed_forward.w1", "feed_forward.w3", "feed_forward.w2"),
        attention_output="out_proj",
        head_norms=("q_layernorm", "k_layernorm"),
        final_norm="embedding_norm",
    ),
}


def activation_of(config: PreTrainedConfig) -> Activation | None:
    text = config.get_text_config()
    return _ACTIVATIONS.get(getattr(text, "hidden_activation", None) or getattr(text, "hidden_act", "silu"))


def can_fuse(config: PreTrainedConfig) -> bool:
    return config.get_text_config().model_type in FAMILIES and activation_of(config) is not None
