"""The example on an adapter's model card."""

from tunegate.models.base import Base


def usage(repo: str, base: Base, system_prompt: str | None) -> str:
    revision = "" if base.is_local else f", revision={base.revision!r}"
    system = [{"role": "system", "content": system_prompt}] * bool(system_prompt)
    return f"""from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

repo = {repo!r}
tokenizer = AutoTokenizer.from_pretrained(repo)
model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained({base.name!r}{revision}), repo)
messages = {[*system, {"role": "user", "content": "Your message"}]!r}
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
output = model.generate(**inputs, generation_config=GenerationConfig.from_pretrained(repo, max_new_tokens=256))
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""
