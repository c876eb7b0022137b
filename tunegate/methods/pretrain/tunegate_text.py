"""Continues a text, for `tunegate sample`, `mlflow.pyfunc.load_model` and `mlflow models serve`.

A copy is stored with each version and runs where tunegate is not installed, so it imports nothing from tunegate.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

_OPTIONS = ("max_tokens", "temperature", "seed")


def _load_pyfunc(path: str) -> "TextGenerator":
    return TextGenerator.open(Path(path))


def added_bos(tokenizer: Any) -> int | None:
    """The token that the tokenizer puts before every text, if any."""
    bos: int | None = tokenizer.bos_token_id if tokenizer else None
    return bos if bos is not None and tokenizer.encode("a")[:1] == [bos] else None


@dataclass(frozen=True)
class TextGenerator:
    model: Any
    tokenizer: Any
    """None for a model that was trained on bare token ids."""

    @classmethod
    def open(cls, folder: Path) -> Self:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        model = AutoModelForCausalLM.from_pretrained(
            folder, dtype="auto" if device == "cuda" else torch.float32, device_map={"": device}, use_safetensors=True
        )
        return cls(model.eval(), AutoTokenizer.from_pretrained(folder) if any(folder.glob("tokenizer*")) else None)

    def predict(self, request: Any, params: dict[str, Any] | None = None) -> Any:
        """{"prompt": …} gives {"text": …}. Several may come as a list, or as the rows of a data frame."""
        request = request.to_dict("records") if hasattr(request, "to_dict") else request
        if isinstance(request, list):
            return [self.predict(each, params) for each in request]
        if not isinstance(request, dict) or not isinstance(request.get("prompt"), str):
            raise ValueError('Send a request as in {"prompt": "Once upon a time"}')
        options = request | (params or {})
        if unknown := sorted(options.keys() - {"prompt", *_OPTIONS}):
            raise ValueError(f"{unknown[0]} does not apply to text. The options are: {', '.join(_OPTIONS)}.")
        return {"text": self.write(**options)}

    def write(self, prompt: str, max_tokens: int = 200, temperature: float = 0.8, seed: int = 0) -> str:
        """Continue the prompt. If the prompt is too long, the model reads its end."""
        if self.tokenizer is None:
            raise ValueError("This model was trained on token ids without a tokenizer, so it can read no text.")
        end = self.tokenizer.eos_token_id
        context = getattr(self.model.config, "max_position_embeddings", 2**31)
        first = added_bos(self.tokenizer)
        given = [
            end if first is None else first,
            *self.tokenizer.encode(prompt, add_special_tokens=False, split_special_tokens=True),
        ]
        sampling = {"do_sample": True, "temperature": float(temperature)} if temperature else {"do_sample": False}
        written: list[int] = []
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            while len(written) < max_tokens and written[-1:] != [end]:
                wanted = min(max_tokens - len(written), context // 2)
                tokens = torch.tensor([(given + written)[wanted - context :]], device=self.model.device)
                if first is not None:
                    tokens[0, 0] = first
                output = self.model.generate(
                    tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=wanted, eos_token_id=end, **sampling
                )
                written += output[0, tokens.shape[1] :].tolist()
        before, after = (self.tokenizer.decode(each, skip_special_tokens=True) for each in (given, given + written))
        return str(after[len(before) :])
