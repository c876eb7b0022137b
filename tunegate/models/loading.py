"""Loads a base model's weights."""

import ctypes
import platform
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel

from tunegate.errors import InputError, brief
from tunegate.models.base import Base, quantization_settings
from tunegate.models.hardware import CPU, WORKSPACE_BYTES, Device
from tunegate.models.memory import Budget
from tunegate.models.size import Size
from tunegate.wording import gibibytes

_MALLOC_THRESHOLDS = {-3: 2**20, -1: 2**26}  # M_MMAP_THRESHOLD and M_TRIM_THRESHOLD
_READ: dict[str, Any] = {"backend": "pread"}


def load_config(base: Base) -> PreTrainedConfig:
    try:
        config: PreTrainedConfig = AutoConfig.from_pretrained(base.id, **base.loading_options())
    except ValueError as error:
        raise InputError(f"model: cannot load {base.id}: {brief(error)}") from error
    return config


def budget_for(base: Base, device: Device, *, longest: int, free: int, shards: int = 1) -> Budget:
    """The memory budget, from the configuration alone, so a model that cannot fit is refused before any download."""
    config = load_config(base)
    stored = quantization_settings(config.to_dict())
    is_stored_small = bool(stored.get("load_in_4bit") or stored.get("bits") == 4)
    return Budget(
        Size.of(config, base.trust_remote_code),
        device,
        free=free,
        longest=longest,
        nf4=is_stored_small if stored else device.quantization(base.quantization) == "nf4",
        may_quantize=not stored and shards == 1,
        shards=shards,
    )


def require_room(base: Base, output: Path, work: str, remedy: str, *, in_memory: int, on_disk: int) -> None:
    """Refuse a conversion that takes more than is free, given its bytes for each parameter.

    Every conversion starts from all the weights in float32, in the CPU's memory.
    """
    parameters = Size.of(load_config(base), base.trust_remote_code).parameters
    disk = next(folder for folder in (output, *output.parents) if folder.exists())
    for what, needed, free in [
        ("of the CPU's memory", parameters * in_memory + WORKSPACE_BYTES, CPU.free_bytes()),
        (f"on the disk of {disk}", parameters * on_disk, shutil.disk_usage(disk).free),
    ]:
        if needed > free:
            raise InputError(
                f"{work} needs at least {gibibytes(needed)} {what}, and {gibibytes(free)} is free "
                f"({parameters / 1e6:,.0f}M parameters in float32, however the model was trained).\n{remedy}"
            )


def load_base(base: Base, device: Device, *, shards: int = 1) -> PreTrainedModel:
    """Load the base model. With several shards, each worker loads only its own shard."""
    # transformers shards over the kind of device that torch was built for, whether or not there is one.
    if shards > 1 and device.kind == "cpu" and torch.accelerator.current_accelerator():
        raise InputError("train.fsdp: torch finds no GPU, and on CPUs it takes torch's CPU build.")
    placement = {"distributed_config": {"fsdp_size": shards}} if shards > 1 else {"device_map": {"": device.kind}}
    config = load_config(base)
    options = base.loading_options() | placement
    reading: AbstractContextManager[None] = nullcontext()
    if stored := quantization_settings(config.to_dict()):  # each quantization format reads only the key that it knows
        config.quantization_config = stored | {"dequantize": True, "bnb_4bit_compute_dtype": device.dtype}
        options["config"] = config
    elif device.quantization(base.quantization) == "nf4":
        reading = _quantizing_leanly() if device.kind == "cpu" else reading
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=device.dtype,
        )
    try:
        with reading:
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                base.id,
                dtype=device.dtype,
                use_safetensors=True,  # the alternative is a pickle
                output_loading_info=True,
                **options,
            )
    except OSError as error:
        if not base.is_local and "does not appear to have a file named" not in str(error):
            raise  # probably a transient network error
        raise InputError(f"model: {base.id} has no weights in safetensors format: {brief(error)}") from error
    model: PreTrainedModel = loaded[0]
    if missing := sorted(loaded[1]["missing_keys"]):
        # transformers fills these with random numbers and carries on.
        raise InputError(f"model: {base.id} lacks {len(missing)} of its weights, such as {missing[0]}.")
    _make_repeatable(model)
    return model


@contextmanager
def _quantizing_leanly() -> Iterator[None]:
    """Keep a process that quantizes on the CPU to the memory that its tensors need.

    transformers maps the checkpoint, whose pages then stay resident: 15 GiB for an 8B model. So it is read instead.
    glibc would put the 4-bit weights between their freed temporaries, and keep a third more memory. So from here on,
    each large tensor gets a mapping of its own.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, size in _MALLOC_THRESHOLDS.items():
            ctypes.CDLL(None).mallopt(option, size)
    with patch("transformers.modeling_utils.safe_open", lambda *file, **how: safe_open(*file, **how | _READ)):
        yield


def _make_repeatable(model: torch.nn.Module) -> None:
    """Disable dropout and weight repacking, so that the frozen model gives the same numbers in training and scoring."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if name.endswith("dropout") and isinstance(value, float):
                setattr(module, name, 0.0)
            # On such a CPU, bitsandbytes would repack its weights for bf16 inference at the first evaluation.
            elif name == "support_avx512bf16_for_cpu":
                setattr(module, name, False)
