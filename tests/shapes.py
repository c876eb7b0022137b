"""The dimensions of models that people tune on one GPU, as their published configurations give them."""

from transformers import Gemma3Config, LlamaConfig, Qwen3Config


def _dimensions(layers, width, mlp_width, heads, key_heads, head_size, vocabulary, context):
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head_size,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
    }


def _gemma3(*dimensions):
    vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
    vision |= {"image_size": 896, "patch_size": 14, "vision_use_head": False}
    return Gemma3Config(text_config=_dimensions(*dimensions) | {"sliding_window": 1024}, vision_config=vision)


SHAPES = {
    "Llama-3.1-8B": lambda: LlamaConfig(**_dimensions(32, 4096, 14336, 32, 8, 128, 128_256, 131_072)),
    "Qwen3-14B": lambda: Qwen3Config(**_dimensions(40, 5120, 17408, 40, 8, 128, 151_936, 40_960)),
    "Gemma-3-4B": lambda: _gemma3(34, 2560, 10240, 8, 4, 256, 262_208, 131_072),
    "Gemma-3-12B": lambda: _gemma3(48, 3840, 15360, 16, 8, 256, 262_208, 131_072),
}
