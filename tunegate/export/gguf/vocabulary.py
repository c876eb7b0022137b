"""Writes the tokenizer into a GGUF file.

llama.cpp has a fixed set of named pre-tokenizers. The matching one is inferred from the tokenizer that training loaded.
"""

import json
import re
from typing import Any

from gguf import GGUFWriter, TokenType

from tunegate.data.templates.chat import ChatFormat
from tunegate.export.prompting import QUESTION

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPLITTERS = {  # by their steps, and whether a word that is in the vocabulary skips the merges
    (("bytes and words",), False): "gpt-2",
    (("digits", "bytes and words"), False): "smollm",
    ((_WORDS.replace("DIGITS", r"\p{N}"), "bytes"), False): "qwen2",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"), "bytes"), True): "llama-bpe",
}
_NEVER_MERGED = -1e9


def obstacle(tokenizer: Any) -> str | None:
    spec = _spec(tokenizer)
    if not spec or spec["model"]["type"] != "BPE" or not (_splitter(spec) or _space_prefix(spec)):
        return "its tokenizer cuts text in a way that tunegate cannot describe to llama.cpp"
    if any(token["lstrip"] or token["rstrip"] for token in spec["added_tokens"]):
        return "its tokenizer strips the spaces around special tokens"
    return None


def adds_bos(chat: ChatFormat) -> bool:
    """Whether llama.cpp is to put the first token in itself. It then leaves out the template's."""
    bos = chat.template.tokenizer.bos_token
    return bool(chat.template.adds_bos and chat.prompt({"messages": QUESTION}).startswith(bos))


def describe(writer: GGUFWriter, chat: ChatFormat, size: int) -> None:
    """Write the vocabulary. `size` is the number of embedding rows, which may exceed the number of tokens."""
    tokenizer = chat.template.tokenizer
    spec = _spec(tokenizer)
    known = {number: token for token, number in tokenizer.get_vocab().items()}
    tokens = [known.get(number, f"[PAD{number}]") for number in range(size)]
    splitter = _splitter(spec)
    merges = spec["model"]["merges"]
    writer.add_tokenizer_model("gpt2" if splitter else "llama")
    writer.add_tokenizer_pre(splitter or "default")
    writer.add_token_list(tokens)
    writer.add_token_types([_kind(chat, known.get(number), has_bytes=not splitter) for number in range(size)])
    if splitter:
        writer.add_token_merges([" ".join(merge) for merge in merges])
    else:  # SentencePiece merges the pair whose result has the highest score
        ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks[token]) if token in ranks else _NEVER_MERGED for token in tokens])
        writer.add_add_space_prefix(_adds_a_space(chat, spec))
    _special_tokens(writer, chat)


def _adds_a_space(chat: ChatFormat, spec: dict[str, Any]) -> bool:
    """Whether llama.cpp should put a space before each text between special tokens. A real prompt shows that."""
    texts = chat.control_token.split(chat.prompt({"messages": QUESTION}))
    affected = {"always": texts, "first": texts[:1]}.get(_space_prefix(spec) or "", [])
    return any(spec["normalizer"] or not text.startswith(" ") for text in affected if text)


def _special_tokens(writer: GGUFWriter, chat: ChatFormat) -> None:
    tokenizer = chat.template.tokenizer
    for add, number in zip(
        (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), chat.stop_ids, strict=False
    ):
        add(number)
    writer.add_bos_token_id(chat.stop_ids[0] if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
    if tokenizer.unk_token_id is not None:
        writer.add_unk_token_id(tokenizer.unk_token_id)
    writer.add_add_bos_token(adds_bos(chat))
    writer.add_add_eos_token(False)


def _kind(chat: ChatFormat, token: str | None, *, has_bytes: bool) -> TokenType:
    if token is None:
        return TokenType.UNUSED
    if token in chat.template.added_tokens:
        return TokenType.CONTROL if chat.control_token.fullmatch(token) else TokenType.USER_DEFINED
    return TokenType.BYTE if has_bytes and re.fullmatch("<0x[0-9A-F]{2}>", token) else TokenType.NORMAL


def _spec(tokenizer: Any) -> dict[str, Any]:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return dict(json.loads(backend.to_str())) if backend else {}


def _splitter(spec: dict[str, Any]) -> str | None:
    """llama.cpp's name for a byte-level pre-tokenizer.

    llama.cpp normalises nothing, so only NFC text comes out alike.
    """

    def name(step: dict[str, Any]) -> str:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": with_words}:
                return "bytes and words" if with_words else "bytes"
            case {"type": "Digits", "individual_digits": True}:
                return "digits"
            case {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": pattern}}:
                return str(pattern)
        return "unknown"

    if spec["normalizer"] not in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []}):
        return None
    first = spec["pre_tokenizer"] or {}
    steps = tuple(map(name, first.get("pretokenizers", [first])))
    return _SPLITTERS.get((steps, spec["model"]["ignore_merges"]))


def _space_prefix(spec: dict[str, Any]) -> str | None:
    """Where a SentencePiece-style tokenizer puts a space before the text."""
    match spec["normalizer"], spec["pre_tokenizer"], spec["model"]["byte_fallback"]:
        case None, {"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": scheme}, True:
            return str(scheme)
        case {"normalizers": [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "content": "▁"}]}, None, True:
            return "always"
    return None
