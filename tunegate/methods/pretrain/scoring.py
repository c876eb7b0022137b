"""Scores language models: the loss on documents, through each model's own tokenizer, and continuations."""

from dataclasses import dataclass
from typing import Any

import torch

from tunegate.data.kinds.documents import ids_of
from tunegate.gate.metrics import Loss
from tunegate.methods.pretrain.design import has_tokenizer
from tunegate.methods.pretrain.model import decode, encode, open_model, open_tokenizer, token_losses
from tunegate.methods.pretrain.tunegate_text import TextGenerator, added_bos
from tunegate.methods.scoring import ScoreJob
from tunegate.models.hardware import Device, choose_device
from tunegate.store.attachments import Attachments

_LOGITS_AT_ONCE = 2**25
_SHOWN_CHARACTERS, _WRITTEN_TOKENS = 160, 48


def score_models(job: ScoreJob) -> None:
    device = choose_device()
    attachments = Attachments(job.attachments)
    for request in job.requests:
        spec = request.spec
        folder = spec.rendering.tokenizer
        reader = _Reader(
            open_model(spec.base, spec.weights, folder, device).eval(),
            open_tokenizer(folder) if has_tokenizer(folder) else None,
            spec.rendering.max_length,
            device,
            attachments,
        )
        work = reader.loss if request.kind == "loss" else reader.continuation
        request.store_results({id_: work(record) for id_, record in request.read().items()})
        del reader, work  # before the next model is loaded


@dataclass(frozen=True)
class _Reader:
    model: Any
    tokenizer: Any
    context: int
    device: Device
    attachments: Attachments

    @torch.no_grad()
    def loss(self, record: Any) -> Loss | None:
        """The summed loss over non-overlapping windows.

        A text is prefixed with EOS, so all its tokens count. The first token of a block of ids is only context.
        """
        if "text" in record:
            tokens = [self.tokenizer.eos_token_id, *encode(self.tokenizer, [record["text"]])[0]]
        else:
            tokens = ids_of(record, self.attachments[record["attachment"]]).tolist()
        if len(tokens) < 2:
            return None
        tokens_T = torch.tensor(tokens, device=self.device.kind)
        whole = (len(tokens) - 1) // self.context
        at_once = max(1, _LOGITS_AT_ONCE // (self.context * self.model.get_input_embeddings().num_embeddings))
        batches = [*tokens_T.unfold(0, self.context + 1, self.context).split(at_once)] if whole else []
        rest = tokens_T[whole * self.context :]
        if len(rest) > 1:
            batches.append(rest[None])
        bos = added_bos(self.tokenizer)
        with self.device.autocast():
            total = sum(token_losses(self.model, batch, bos).double().sum().item() for batch in batches)
        return Loss(total=total, tokens=len(tokens) - 1, bytes=len(self._text(record).encode()))

    def continuation(self, record: Any) -> dict[str, str]:
        if not (text := self._text(record)):
            return {}
        cut = min(_SHOWN_CHARACTERS, len(text) // 2)
        cut = max(text.rfind(" ", 0, cut), 0) or cut  # a prompt that ends within a word is tokenized unlike any text
        written = TextGenerator(self.model, self.tokenizer).write(
            text[:cut], max_tokens=_WRITTEN_TOKENS, temperature=0.7
        )
        return {"prompt": text[:cut], "expected": text[cut : cut + _SHOWN_CHARACTERS], "text": written}

    def _text(self, record: Any) -> str:
        if "text" in record or not self.tokenizer:
            return str(record.get("text", ""))
        return decode(self.tokenizer, ids_of(record, self.attachments[record["attachment"]])[1:].tolist())
