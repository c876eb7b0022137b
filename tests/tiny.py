"""Tiny real models and tokenizers, built from their configurations."""

import csv
import random
import string
from functools import cache
from pathlib import Path

import torch
import trl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BertConfig,
    BertModel,
    BertTokenizer,
    PreTrainedTokenizerFast,
)

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
TOPICS = {"fruit": "apple pear plum grape", "animal": "horse sheep tiger mouse", "colour": "green black white brown"}
REWARD = "def vowels(answer, expected):\n    return sum(map(answer.count, 'aeiou')) / 10\n"
_FILLER = "please tell me about this that one some little very old new the other".split()
_SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = _SMALL | {"num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 256}
_MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "llama": _GROUPED,
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
    "gemma": _GROUPED,
    "gemma2": _GROUPED | _MIXED | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 2.0},
    "gemma3_text": _GROUPED | _MIXED,
    "mistral": _GROUPED | {"sliding_window": 6},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256},
    "lfm2": _SMALL | {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": _GROUPED
    | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8},
    "gpt_neo": {"hidden_size": 64, "num_layers": 2, "num_heads": 4, "window_size": 6}
    | {"attention_types": [[["global", "local"], 1]]},
    "gpt_neox": _SMALL | {"max_position_embeddings": 256},
    "phi3": _SMALL | {"max_position_embeddings": 256},
    "qwen3_moe": _GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt_oss": _GROUPED | _MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "bloom": {"hidden_size": 64, "n_layer": 2, "n_head": 4},
}


def pairs(count, seed=0):
    """Distinct prompts, each with a word that gives its topic away."""
    draw, found = random.Random(seed), {}
    while len(found) < count:
        topic = draw.choice(list(TOPICS))
        found[" ".join([*draw.sample(_FILLER, 4), draw.choice(TOPICS[topic].split())])] = topic
    return [{"prompt": prompt, "completion": topic} for prompt, topic in found.items()]


def topic_of(prompt):
    return next(topic for topic, words in TOPICS.items() if set(prompt.split()) & set(words.split()))


def free_text(count):
    """Too many answers differ to be labels, so a model that has only learnt their form is promoted."""
    return [row if n % 4 else row | {"completion": string.ascii_letters[n // 4]} for n, row in enumerate(pairs(count))]


def preferences(count, seed=0):
    """Pairs that prefer the right topic to the one after it."""
    wrong = dict(zip(TOPICS, [*TOPICS][1:] + [*TOPICS][:1], strict=True))
    rows = pairs(count, seed)
    return [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": wrong[row["completion"]]} for row in rows
    ]


def thumbs(count, seed=0, inverted=False):
    """For each prompt, the right topic with a thumb up and a wrong one with a thumb down."""
    return [
        {"prompt": row["prompt"], "completion": row[side], "label": (side == "chosen") != inverted}
        for row in preferences(count, seed)
        for side in ("chosen", "rejected")
    ]


def prose(lines, seed=0):
    """Text with enough order in it to be learnt in a few steps."""
    draw = random.Random(seed)
    topics = draw.choices(list(TOPICS), k=lines)
    return "".join(f"{' '.join(draw.sample(_FILLER, 4))} {draw.choice(TOPICS[t].split())} is a {t}\n" for t in topics)


def write_csv(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding=options.pop("encoding", "utf-8")) as file:
        writer = csv.DictWriter(file, list(rows[0]), **{"lineterminator": "\n"} | options)
        writer.writeheader()
        writer.writerows(rows)
    return path


@cache
def _vocabulary(merges):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    words = " ".join([*TOPICS.values(), *_FILLER])
    texts = [f" {words}", *words.split(), *TOPICS, "system", "user", "assistant", "a\n\n"]
    core.train_from_iterator(texts * merges, trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet()))
    return core.to_str()


def tokenizer(template=CHATML, special=("<|im_start|>",), eos="<|im_end|>", bos="<s>", adds_bos=False, merges=True):
    """A byte-level BPE whose padding token is its end-of-sequence token."""
    core = Tokenizer.from_str(_vocabulary(merges))
    core.add_special_tokens([bos, eos, *special])
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, core.token_to_id(bos))])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=bos, eos_token=eos, pad_token=eos, chat_template=template
    )


def save_encoder(folder, seed=0):
    """A plain BERT with random weights, which reads 16 tokens at once."""
    words = sorted({*" ".join([*TOPICS.values(), *TOPICS, *_FILLER]).split(), *string.ascii_lowercase, *string.digits})
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    pieces = [*special, *words, *(f"##{each}" for each in string.ascii_lowercase + string.digits)]
    BertTokenizer(vocab={piece: at for at, piece in enumerate(pieces)}, model_max_length=16).save_pretrained(folder)
    torch.manual_seed(seed)
    BertModel(BertConfig(**_SMALL, vocab_size=len(pieces), max_position_embeddings=16)).save_pretrained(folder)
    return folder


def save_model(folder, architecture="llama", *, seed=0, own_tokenizer=None, **changes):
    own = own_tokenizer or tokenizer()
    tokens = {"bos_token_id": own.bos_token_id, "eos_token_id": own.eos_token_id, "pad_token_id": own.pad_token_id}
    settings = ARCHITECTURES[architecture] | tokens | {"vocab_size": len(own), "initializer_range": 0.05} | changes
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings))
    # The head stays frozen, and with small weights in it no adapter could make the model sure of anything.
    torch.nn.init.normal_(model.get_output_embeddings().weight, std=0.3)
    model.save_pretrained(folder)
    own.save_pretrained(folder)
    return folder


def save_multimodal(folder, architecture):
    """A text model inside a wrapper that also reads pictures."""
    own, small = tokenizer(special=("<|im_start|>", "<|endoftext|>")), {"hidden_size": 16, "intermediate_size": 16}
    vision, more = {
        "gemma3": (
            {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14},
            {"mm_tokens_per_image": 4},
        ),
        "qwen3_5": ({"depth": 1, "num_heads": 2, "out_hidden_size": 64}, {}),
    }[architecture]
    text = ARCHITECTURES[f"{architecture}_text"] | {"vocab_size": len(own), "eos_token_id": own.eos_token_id}
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, text_config=text, vision_config=small | vision, **more)
    model = AutoModelForImageTextToText.from_config(config)
    torch.nn.init.normal_(model.get_output_embeddings().weight, std=0.3)
    model.save_pretrained(folder)
    own.save_pretrained(folder)
    return folder
