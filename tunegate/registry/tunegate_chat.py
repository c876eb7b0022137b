"""Answers chat requests for `mlflow.pyfunc.load_model` and `mlflow models serve`.

A copy is stored with each version and runs where tunegate is not installed, so it imports nothing from tunegate.
Versions that one process loads share the first copy, so it must go on reading every format of serving.json.
"""

import gc
import hashlib
import json
import re
import time
import uuid
from pathlib import Path
from typing import Any

import torch
from mlflow.artifacts import download_artifacts
from mlflow.exceptions import MlflowException
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, GenerationConfig

Json = dict[str, Any]
_DEFAULTS: Json = {"tools": None, "max_tokens": 512, "max_completion_tokens": None, "temperature": 0, "top_p": 1.0}
_FIXED: Json = {"n": 1, "stream": False}


def _load_pyfunc(path: str) -> "ChatModel":
    return ChatModel(Path(path))


class ChatModel:
    def __init__(self, folder: Path) -> None:
        self._spec = json.loads((folder / "serving.json").read_bytes())
        base = self._spec["base"]
        report_path = folder / "training_report.json"
        report = json.loads(report_path.read_bytes()) if report_path.exists() else {}
        if profile := report.get("profile"):
            self._spec |= {key: profile[key] for key in ("system_prompt", "has_fixed_prompt")}
        if is_full_model := (folder / "config.json").exists():
            base |= {"id": str(folder.absolute()), "revision": None}
        elif not Path(base["id"]).exists() and (foundation := report.get("foundation")):
            base["id"] = download_artifacts(f"models:/{foundation['pipeline']}/{foundation['version']}")
        self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=base["trust_remote_code"])
        self._model: Any = _load_base(base, self._spec["revision_files"])
        self._model.generation_config = GenerationConfig.from_pretrained(folder)
        if not is_full_model:
            self._model = PeftModel.from_pretrained(self._model, folder).eval()

    def predict(self, request: Any, params: Json | None = None) -> Any:
        """An OpenAI chat request, or several as a list or as the rows of a data frame."""
        if hasattr(request, "to_dict"):
            request = request.to_dict("records")
        if isinstance(request, list):
            return [self.predict(each, params) for each in request]
        if not isinstance(request, dict) or not isinstance(request.get("messages"), list) or not request["messages"]:
            raise _refusal('Send a chat request: {"messages": [{"role": "user", "content": "…"}]}')
        options = _DEFAULTS | {key: value for key, value in (request | (params or {})).items() if value is not None}
        for key in options.keys() - {"messages", "model", "user", *_DEFAULTS}:
            if key not in _FIXED or options[key] != _FIXED[key]:
                raise _refusal(f"{key} is not supported. The options are: {', '.join(_DEFAULTS)}.")
        try:
            text = prompt_text(self._tokenizer, self._spec, options["messages"], options["tools"])
        except Exception as error:  # a template may raise anything
            raise _refusal(f"Cannot read these messages: {error}") from error
        return self._complete(self._tokenizer.encode(text, add_special_tokens=False), options)

    def _complete(self, prompt: list[int], options: Json) -> Json:
        wanted, context = options["max_completion_tokens"] or options["max_tokens"], self._spec["context_length"]
        if context and len(prompt) >= context:
            raise _refusal(f"The conversation has {len(prompt)} tokens, and the model reads {context}.")
        sampling = {"do_sample": True, "temperature": float(options["temperature"]), "top_p": options["top_p"]}
        tokens = torch.tensor([prompt], device=self._model.device)
        answer = self._model.generate(
            input_ids=tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=min(wanted, context - len(prompt)) if context else wanted,
            **(sampling if options["temperature"] else {}),
        )[0, len(prompt) :].tolist()
        stopped = answer[-1] in self._model.generation_config.eos_token_id
        message = {"role": "assistant", "content": self._tokenizer.decode(answer, skip_special_tokens=True)}
        return {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion",
            "created": int(time.time()),
            "choices": [{"index": 0, "message": message, "finish_reason": "stop" if stopped else "length"}],
            "usage": {
                "prompt_tokens": len(prompt),
                "completion_tokens": len(answer),
                "total_tokens": len(prompt) + len(answer),
            },
        }


def prompt_text(tokenizer: Any, spec: Json, messages: list[Json], tools: list[Json] | None) -> str:
    """The prompt as it was in training."""
    dialect = spec["dialect"]
    if token := re.search(spec["control_token"], json.dumps([messages, tools], ensure_ascii=False)):
        raise ValueError(f"they contain the model's control token {token[0]}")
    messages = [_plain(message, dialect["text_arguments"]) for message in messages]
    if spec.get("has_fixed_prompt"):  # the version was judged under no other system prompt
        messages = [message for message in messages if message["role"] != "system"]
    if spec["system_prompt"] and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": spec["system_prompt"]})
    if dialect["fold_system"] and messages[0]["role"] == "system":
        system = messages.pop(0)["content"]
        user = next(message for message in messages if message["role"] == "user")
        user["content"] = f"{system}\n\n{user['content']}"
    if dialect["content_parts"]:
        messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    source = tokenizer.get_chat_template(tools=tools)
    source = spec["stopped_clock"] + source if "strftime_now" in source else source
    return str(
        tokenizer.apply_chat_template(messages, tools, chat_template=source, add_generation_prompt=True, tokenize=False)
    )


def _plain(message: Json, text_arguments: bool) -> Json:
    role, content = message["role"].replace("developer", "system"), message.get("content") or ""
    if role not in ("system", "user", "assistant", "tool"):
        raise ValueError(f"{role} is not a role")
    text = content if isinstance(content, str) else "".join(part["text"] for part in content)
    plain = {key: value for key, value in message.items() if value} | {"role": role, "content": text}
    if "reasoning_content" in plain and not (text and "tool_calls" in plain):
        plain["thinking"] = plain["reasoning_content"]

    def call(given: Json) -> Json:
        arguments = given["function"]["arguments"]
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        arguments = json.dumps(arguments, ensure_ascii=False) if text_arguments else arguments
        return given | {"function": given["function"] | {"arguments": arguments}}

    return plain | ({"tool_calls": list(map(call, message["tool_calls"]))} if "tool_calls" in plain else {})


def _load_base(base: Json, revision_files: list[str]) -> Any:
    is_local = Path(base["id"]).is_absolute()
    if is_local and base["revision"] and _digest(Path(base["id"]), revision_files) != base["revision"]:
        raise MlflowException(f"The base model in {base['id']} is gone, or has changed since this version was trained.")
    device, dtype = "cpu", torch.float32
    if torch.cuda.is_available():
        device, dtype = "cuda", torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
    if dtype == torch.float16 and base.get("avoids_fp16"):
        dtype = torch.float32
    options = {"revision": None if is_local else base["revision"], "trust_remote_code": base["trust_remote_code"]}
    config = AutoConfig.from_pretrained(base["id"], **options)
    if stored := (config.get_text_config().to_dict() | config.to_dict()).get("quantization_config"):
        config.quantization_config = stored | {"dequantize": True, "bnb_4bit_compute_dtype": dtype}
        options["config"] = config
    elif base["quantization"] == "nf4":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    model: Any = AutoModelForCausalLM.from_pretrained(
        base["id"], dtype=dtype, device_map={"": device}, use_safetensors=True, **options
    )
    for module in model.modules():  # on a CPU with bf16, bitsandbytes would round more than when the version was scored
        module.support_avx512bf16_for_cpu = False
    with torch.no_grad():
        overflows = dtype == torch.float16 and not model(torch.arange(16, device=device)[None]).logits.isfinite().all()
    if overflows:  # as Gemma 3 does
        del model
        gc.collect()
        return _load_base(base | {"avoids_fp16": True}, revision_files)
    return model


def _digest(folder: Path, patterns: list[str]) -> str:
    digests = {}
    for path in filter(Path.is_file, (path for pattern in patterns for path in folder.glob(pattern))):
        with path.open("rb") as file:
            digests[path.name] = hashlib.file_digest(file, "sha256").hexdigest()[:32]
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()[:32]


def _refusal(message: str) -> Exception:
    refusal: Exception = MlflowException.invalid_parameter_value(message)
    return refusal
