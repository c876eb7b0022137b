"""A GPU that computes nothing. Real code runs on meta tensors, and its bytes, operations and waits are counted.

What stands in for CUDA is here: which attention kernel torch picks, FlexAttention's need for shared memory, and the
values that the host reads, which are all zero. The allocator's fragmentation is not simulated.
"""

import gc
import weakref
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from bitsandbytes.nn import Linear4bit, Params4bit
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from tunegate.fastpath import attention, check, choice
from tunegate.models import memory
from tunegate.models.gpus import CONTEXT_BYTES
from tunegate.models.hardware import Device

aten = torch.ops.aten
# By GPU, head size and bytes of a number. From compiling an attention kernel in torch's tiles with Triton 3.9.
FLEX_SHARED_BYTES = {
    ("T4", 64, 2): 32_768,
    ("T4", 128, 2): 65_536,
    ("T4", 256, 2): 131_072,
    ("T4", 64, 4): 49_152,
    ("T4", 128, 4): 82_176,
    ("T4", 256, 4): 147_712,
    ("L4", 64, 2): 50_176,
    ("L4", 128, 2): 99_328,
    ("L4", 256, 2): 152_576,
    ("L4", 64, 4): 82_944,
    ("L4", 128, 4): 148_480,
    ("L4", 256, 4): 135_680,
    ("H100", 128, 2): 132_096,
    ("H100", 256, 2): 131_584,
    ("H100", 128, 4): 156_800,
    ("H100", 256, 4): 168_576,
}


@dataclass
class Counts:
    peak_bytes: int = 0
    operations: int = 0
    """Those that launch a kernel, so no views."""
    waits: int = 0
    """How often the host reads from the device."""
    math_attentions: int = 0


class Meter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live_bytes, self.counts, self._sizes = 0, Counts(), {}

    @contextmanager
    def counting(self):
        gc.collect()
        self.counts = Counts(self.live_bytes)
        yield self.counts
        self.counts = Counts()

    def __torch_dispatch__(self, operation, types, args=(), options=None):
        options = options or {}
        if args and isinstance(args[0], torch.Tensor) and args[0].is_meta:
            if operation is aten._local_scalar_dense.default:
                self.counts.waits += 1
                return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
            if operation is aten._to_copy.default and options.get("device") == torch.device("cpu"):
                self.counts.waits += 1
                return torch.zeros(args[0].shape, dtype=options.get("dtype", args[0].dtype), device="cpu")
        result = operation(*args, **options)
        tensors = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor) and each.is_meta]
        self.counts.operations += bool(tensors) and not operation.is_view
        for tensor in tensors:
            self.note(tensor)
        return result

    def note(self, tensor):
        storage = tensor.untyped_storage()
        if id(storage) not in self._sizes:
            self._sizes[id(storage)] = storage.nbytes()
            self.live_bytes += storage.nbytes()
            self.counts.peak_bytes = max(self.counts.peak_bytes, self.live_bytes)
            weakref.finalize(storage, self._free, id(storage))

    def _free(self, key):
        self.live_bytes -= self._sizes.pop(key)


class SimulatedGpu(Meter):
    """In its block, tunegate takes the meta device for this GPU."""

    def __init__(self, gpu, monkeypatch):
        super().__init__()
        self.gpu = gpu
        for table in (memory.LOGITS_AT_ONCE, check._GRADIENT_PROBE, choice._ATTENTIONS):
            monkeypatch.setitem(table, "meta", table["cuda"])
        monkeypatch.setattr("bitsandbytes.functional.name2qmap", {})  # a cache, which would keep meta tensors
        monkeypatch.setattr(functional, "scaled_dot_product_attention", self._attention)
        # transformers reads the positions to see that a row is one sequence, and a meta tensor has no values.
        monkeypatch.setattr("transformers.masking_utils.find_packed_sequence_indices", lambda positions: None)
        monkeypatch.setattr(attention, "_flex_kernel", lambda: self._flex_attention)
        monkeypatch.setattr(Device, "free_bytes", lambda _: gpu.memory - CONTEXT_BYTES - self.live_bytes)

    def load(self, config, dtype):
        """The model in nf4, as transformers loads it."""
        with _disable_current_modes():
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(config, dtype=dtype)
            for name, layer in list(model.named_modules()):
                if type(layer) is torch.nn.Linear and name != "lm_head":
                    small = Linear4bit(layer.in_features, layer.out_features, False, dtype, device="meta")
                    weight = Params4bit(layer.weight.data, requires_grad=False, quant_type="nf4", module=small)
                    small.weight = weight._quantize("meta")
                    small.bias = layer.bias
                    model.set_submodule(name, small)
        model.is_loaded_in_4bit = True
        states = [weight.quant_state for weight in model.parameters() if isinstance(weight, Params4bit)]
        for tensor in [*model.parameters(), *(each.absmax for state in states for each in (state, state.state2))]:
            self.note(tensor)
        return model

    def _attention(self, query, key, value, attn_mask=None, *, enable_gqa=False, is_causal=False, **options):
        """Flash attention needs half precision, no mask and a newer GPU. The efficient kernel takes no grouped keys."""
        if attn_mask is None and self.gpu.has_bf16 and query.dtype != torch.float32:
            return aten._scaled_dot_product_flash_attention(query, key, value, is_causal=is_causal)[0]
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = attention.additive(attn_mask, query.dtype)
        if query.shape[1] == key.shape[1]:
            if attn_mask is not None:
                if attn_mask.stride(-2) % 8:
                    attn_mask = attn_mask.clone()  # torch pads it
                attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
            return aten._scaled_dot_product_efficient_attention(query, key, value, attn_mask, True)[0]
        self.counts.math_attentions += 1
        return aten._scaled_dot_product_attention_math(query, key, value, attn_mask, 0, is_causal, enable_gqa=True)[0]

    def _flex_attention(self, query, key, value, **options):
        """It saves what flash attention does."""
        needed = FLEX_SHARED_BYTES[self.gpu.name, query.shape[-1], query.dtype.itemsize]
        if needed > self.gpu.shared_memory:
            raise RuntimeError(f"out of resource: shared memory, Required: {needed}")
        return aten._scaled_dot_product_flash_attention(query, key, value)[0]
