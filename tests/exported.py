"""Tiny versions, and their exports made in this process."""

import json
from functools import partial

import tiny
import torch
from peft import LoraConfig, get_peft_model
from transformers import GenerationConfig

from tunegate.config.publishing import Exports
from tunegate.data.examples import Rendering
from tunegate.data.templates.chat import ChatFormat
from tunegate.export.convert import export
from tunegate.export.job import ExportJob
from tunegate.methods.scoring import ModelSpec
from tunegate.models.base import Base
from tunegate.models.hardware import CPU
from tunegate.models.loading import load_base
from tunegate.records import RECORDS
from tunegate.store import tables

SYSTEM_PROMPT = 'Name the "topic", {{ é }} \\ %} """\nplease.'


class Tuned:
    """A base model with a random adapter."""

    def __init__(self, folder, architecture="llama", quantization="none", save=None, **changes):
        self.folder, self.adapter, self.description = folder, folder / "adapter", folder / "base"
        save = save or partial(tiny.save_model, architecture=architecture)
        save(self.description, **{"initializer_range": 0.15} | changes)
        base = Base(id=str(self.description), revision="", quantization=quantization, trust_remote_code=False)
        self.model = get_peft_model(
            load_base(base, CPU), LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
        )
        for name, weight in self.model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.1)
        self.model.eval().save_pretrained(self.adapter)
        self.chat = ChatFormat.load(Rendering(tokenizer=self.description, system_prompt=SYSTEM_PROMPT, max_length=256))
        self.tokenizer = self.chat.template.tokenizer
        self.tokenizer.save_pretrained(self.adapter)
        GenerationConfig(eos_token_id=self.chat.stop_ids).save_pretrained(self.adapter)
        rendering = Rendering(tokenizer=self.adapter, system_prompt=SYSTEM_PROMPT, max_length=256)
        self.served = ModelSpec(base=base, rendering=rendering, weights=self.adapter)

    def export(self, **settings):
        turns = (zip(("user", "assistant"), row.values(), strict=True) for row in tiny.pairs(4))
        records = ({"messages": [{"role": role, "content": text} for role, text in own]} for own in turns)
        wanted, self.output = Exports(**settings), self.folder / "out"
        job = ExportJob(
            model=self.served,
            description=self.description,
            name="tiny",
            records=tables.store_rows(self.folder, RECORDS, ({"record": json.dumps(each)} for each in records)),
            settings=wanted,
            gguf_names={kind: f"{kind}.gguf" for kind in wanted.gguf},
            output=self.output,
        )
        return {each.name: each for each in export(job)}

    def prompt(self, *texts):
        roles = ("user", "assistant") * len(texts)
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        return messages, self.chat.prompt({"messages": messages})
