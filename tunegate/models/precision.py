"""Takes fp32 in place of fp16 for a model whose activations exceed fp16's range, as Gemma 3's do.

This matters only on a GPU without bf16, such as a T4.
"""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from transformers import PreTrainedConfig

from tunegate.models.base import Base
from tunegate.models.hardware import Device

logger = logging.getLogger(__name__)
T = TypeVar("T")
_PROBED_TOKENS = 16
_KNOWN_TO_OVERFLOW = ("gemma3_text", "qwen3_5_text", "qwen3_5_moe_text", "gpt_oss")


class Fp16OverflowError(Exception):
    """A model gives infinities or NaN in fp16 before it has learnt anything."""


def expected_precision(device: Device, config: PreTrainedConfig) -> Device:
    """What `within_range` will settle on, as far as that is known without the model's weights."""
    overflows = device.dtype == torch.float16 and config.get_text_config().model_type in _KNOWN_TO_OVERFLOW
    return device.in_precision("fp32") if overflows else device


def within_range(device: Device, base: Base, work: Callable[[Device], T]) -> T:
    """Do the work on the device. If that computes in fp16 and the model overflows, do it again in fp32."""
    if device.dtype != torch.float16:
        return work(device)
    if not base.avoids_fp16:
        try:
            return work(device)
        except Fp16OverflowError:
            logger.info("%s overflows in fp16, and this GPU has no bf16, so it computes in fp32.", base.name)
    return work(device.in_precision("fp32"))  # outside the handler, whose traceback holds the first model


@torch.no_grad()
def require_no_overflow(model: Any) -> None:
    """Try a model that is loaded in fp16. The largest activations are at the first token, so a few tokens show them."""
    embedding = model.get_input_embeddings().weight
    if embedding.dtype == torch.float16:
        config = model.config.get_text_config()
        first = config.bos_token_id if isinstance(getattr(config, "bos_token_id", None), int) else 0
        tokens = torch.arange(first, first + _PROBED_TOKENS, device=embedding.device) % config.vocab_size
        if not model(input_ids=tokens[None], use_cache=False).logits.isfinite().all():
            raise Fp16OverflowError
