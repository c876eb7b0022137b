"""What the methods that tune a chat model share."""

from pathlib import Path
from typing import Any

from tunegate.config.schema import Pipeline
from tunegate.data.examples import Rendering
from tunegate.errors import InputError
from tunegate.gate.metrics import Answer, turns_of
from tunegate.methods import Script
from tunegate.methods.scoring import AnswerPair, ModelSpec
from tunegate.models import base
from tunegate.models.base import Base
from tunegate.models.trainable import require_trainable

_UNSTATED_CONTEXT = 2048  # for a model whose configuration gives none, such as BLOOM, which was trained on this many
_NF4 = """nf4 = BitsAndBytesConfig(  # the adapter has learnt on weights that are rounded like this
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
)
"""
_STORED = """config = AutoConfig.from_pretrained({source})
config.quantization_config |= {{"dequantize": True, "bnb_4bit_compute_dtype": dtype}}
"""
_NO_BF16_ON_CPU = """for module in base.modules():  # on a CPU with bf16, bitsandbytes would round more than in training
    module.support_avx512bf16_for_cpu = False
"""
_FULL_MODEL = """from transformers import AutoModelForCausalLM, AutoTokenizer

repo = {repo!r}
model, tokenizer = AutoModelForCausalLM.from_pretrained(repo, device_map="auto"), AutoTokenizer.from_pretrained(repo)"""


def usage(repo: str, base: Base | None) -> str:
    """The example for the model card."""
    return f"""{_loading_the_adapter(repo, base) if base else _FULL_MODEL.format(repo=repo)}
messages = [{{"role": "user", "content": "Your message"}}]  # the template supplies the system prompt of training
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
output = model.generate(**inputs.to(model.device), max_new_tokens=256)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""


def _loading_the_adapter(repo: str, base: Base) -> str:
    """The base is loaded as training did, whose quantization `base` has."""
    trust = ", trust_remote_code=True" if base.trust_remote_code else ""
    source = repr(base.name) + ("" if base.is_local else f", revision={base.revision!r}") + trust
    imported, setup, option = "", "", ""
    if base.stored_quantization:
        imported = ", AutoConfig"
        setup = _STORED.format(source=source)
        option = ", config=config"
    elif base.quantization == "nf4":
        imported, setup, option = ", BitsAndBytesConfig", _NF4, ", quantization_config=nf4"
    exact = _NO_BF16_ON_CPU if base.needs_bitsandbytes else ""
    return f"""import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig{imported}

repo = {repo!r}
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
{setup}base = AutoModelForCausalLM.from_pretrained(
    {source}, dtype=dtype, device_map=device{option}
)
{exact}base.generation_config = GenerationConfig.from_pretrained(repo)  # greedy, with the stop tokens of training
model, tokenizer = PeftModel.from_pretrained(base, repo), AutoTokenizer.from_pretrained(repo{trust})"""


SCRIPT = Script(Path(__file__).parents[2] / "registry" / "tunegate_chat.py", ("peft",), "text-generation", usage)


def describe(pipeline: Pipeline, *, needs_weights: bool = True) -> Rendering:
    description = base.describe(pipeline.model, pipeline.root)
    context = base.context_length(description)
    require_trainable(pipeline, description, needs_weights=needs_weights)
    path = pipeline.model.chat_template
    template = _read_template(pipeline.root / path.expanduser()) if path else base.overlooked_template(description)
    return Rendering(
        tokenizer=description,
        template=template,
        system_prompt=pipeline.data.system_prompt,
        max_length=min(filter(None, [pipeline.data.max_length, context]), default=_UNSTATED_CONTEXT),
        trust_remote_code=pipeline.model.trust_remote_code,
    )


def pin(pipeline: Pipeline, rendering: Rendering) -> base.Base:
    model = pipeline.model.model_copy(update={"quantization": "none"}) if pipeline.is_full_model else pipeline.model
    return base.pin(model, pipeline.root, rendering.tokenizer)


def answer_pair(record: Any, baseline: list[Answer], candidate: list[Answer]) -> AnswerPair:
    """The first turn that the two models answer differently, or else the last."""
    if not candidate:
        return AnswerPair(prompt=record["text"])
    pairs = list(zip(turns_of(record, baseline), turns_of(record, candidate), strict=True))
    old, new = next(((old, new) for old, new in pairs if old.text != new.text), pairs[-1])
    return AnswerPair(
        prompt=new.chat["messages"][-2]["content"],
        expected=new.expected,
        baseline=old.text if old.stopped else f"{old.text}…",
        candidate=new.text if new.stopped else f"{new.text}…",
    )


def load(served: ModelSpec) -> tuple[Any, Any]:
    from peft import PeftModel
    from transformers import GenerationConfig

    from tunegate.data.templates.template import Template
    from tunegate.models.hardware import Device, choose_device
    from tunegate.models.loading import load_base
    from tunegate.models.precision import require_no_overflow, within_range

    served = served.as_loaded()

    def tried(device: Device) -> Any:
        require_no_overflow(bare := load_base(served.base, device))
        return bare

    model = within_range(choose_device(), served.base, tried)
    # Greedy, and with the stop tokens that the model was trained to write.
    model.generation_config = GenerationConfig.from_pretrained(served.rendering.tokenizer)
    if served.weights:
        model = PeftModel.from_pretrained(model, served.weights)
    return model.eval(), Template.load(served.rendering).tokenizer


def _read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"model.chat_template: cannot read {path} as UTF-8 text: {error}") from error
