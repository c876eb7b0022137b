"""The tokenizer: one that the user names, or a byte-level BPE that is trained here."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tunegate.errors import InputError, brief

_END = "<|endoftext|>"
_TRIAL = "Two  spaces,\n\ta Tab, é, 漢 and 🙂"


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
    """Without its class, which transformers would otherwise guess from the architecture of the model beside it."""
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
    """A text that spells a special token stays text."""
    options = {"add_special_tokens": False, "return_attention_mask": False, "split_special_tokens": True}
    tokens: list[list[int]] = tokenizer(texts, verbose=False, **options)["input_ids"]
    return tokens


def decode(tokenizer: Any, tokens: list[int]) -> str:
    return str(tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))
