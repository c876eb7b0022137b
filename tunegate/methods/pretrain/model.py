"""Loads a language model and its tokenizer, or builds them from scratch."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from tunegate.errors import InputError, brief
from tunegate.models.base import SCRATCH, Base
from tunegate.models.hardware import Device
from tunegate.models.loading import load_base

_BLOCK_OUTPUTS = ("o_proj", "down_proj", "c_proj")
_END = "<|endoftext|>"
_TRIAL = "Two  spaces,\n\ta Tab, é, 漢 and 🙂"


def open_model(base: Base, weights: Path | None, design: Path, device: Device, *, seed: int = 0, **changes: Any) -> Any:
    """The model in float32. For a base of random weights, `design` has the configuration, and `changes` override it."""
    if weights or base.id != SCRATCH:
        source = base.model_copy(update={"id": str(weights)}) if weights else base
        return load_base(source, Device(device.kind, torch.float32))
    torch.manual_seed(seed)
    config = AutoConfig.from_pretrained(design, **changes)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(device.kind)


def add_dropout(model: torch.nn.Module, share: float) -> None:
    """Add residual dropout. Llama's built-in dropout is on the attention weights, which rules out the fast kernels."""
    outputs = [module for name, module in model.named_modules() if name.endswith(_BLOCK_OUTPUTS)]
    if not outputs:
        raise InputError("model.dropout: tunegate does not know where this model's blocks end. Set it to 0.")
    for module in outputs:
        module.register_forward_hook(lambda own, _, output: torch.nn.functional.dropout(output, share, own.training))


def token_losses(model: Any, windows_BT: torch.Tensor, bos: int | None) -> torch.Tensor:
    """The loss of each token but a window's first. `bos` replaces the first token, for a model that depends on it."""
    inputs_BT = windows_BT[:, :-1].clone()
    if bos is not None:
        inputs_BT[:, 0] = bos
    logits_BTV = model(input_ids=inputs_BT, use_cache=False).logits
    targets_BT = windows_BT[:, 1:]
    flat = torch.nn.functional.cross_entropy(logits_BTV.flatten(0, 1).float(), targets_BT.flatten(), reduction="none")
    return flat.view(targets_BT.shape)


def open_tokenizer(folder: Path) -> Any:
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"model: cannot load the tokenizer in {folder}: {brief(error)}") from error
    if tokenizer.eos_token_id is None:
        raise InputError(f"model: the tokenizer in {folder} has no end-of-sequence token to put between documents.")
    if decode(tokenizer, encode(tokenizer, [_TRIAL])[0]).strip() != _TRIAL:
        raise InputError(
            f"model: the tokenizer in {folder} loses part of a text, such as case or spacing, so its bits per byte "
            "would look better than they are.\nName a byte-level one, or none."
        )
    return tokenizer


def detached(tokenizer: Any) -> Any:
    """The tokenizer without its class, which transformers would otherwise guess from the model's architecture."""
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        chat_template=tokenizer.chat_template,
        **tokenizer.special_tokens_map,
    )


def train_bpe(texts: Iterable[str], size: int) -> Any:
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[_END], initial_alphabet=alphabet, show_progress=False, max_token_length=32
    )
    core.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_END, pad_token=_END)


def encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """Tokenize the texts. A literal special token in them, such as <|endoftext|>, is encoded as ordinary text."""
    options = {"add_special_tokens": False, "return_attention_mask": False, "split_special_tokens": True}
    tokens: list[list[int]] = tokenizer(texts, verbose=False, **options)["input_ids"]
    return tokens


def decode(tokenizer: Any, tokens: list[int]) -> str:
    return str(tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))
