"""The device to compute on, and the memory that is free there."""

import gc
import logging
import timeit
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil
import torch

from tunegate.config.models import Quantization
from tunegate.config.training import Precision
from tunegate.errors import InputError, brief

logger = logging.getLogger(__name__)

WORKSPACE_BYTES = 256 * 2**20
"""The memory that kernels take beside the tensors."""
_LEAST_BF16_GAIN = 1.25  # the matmul speed-up that pays for the casts around it


@dataclass(frozen=True)
class Device:
    kind: str
    dtype: torch.dtype
    shared_memory: int = field(default=0, compare=False, repr=False)
    """A GPU's, in bytes for one block of threads."""

    @classmethod
    def gpu(cls, *, has_bf16: bool, shared_memory: int) -> "Device":
        """A GPU, in the half precision that it takes by itself."""
        return cls("cuda", torch.bfloat16 if has_bf16 else torch.float16, shared_memory)

    def in_precision(self, precision: Precision) -> "Device":
        if precision == "bf16" and self.dtype == torch.float16:
            raise InputError("train.precision: this GPU has no bf16. Choose auto.")
        return replace(self, dtype={"auto": self.dtype, "bf16": torch.bfloat16, "fp32": torch.float32}[precision])

    def quantization(self, wanted: Quantization) -> Quantization:
        if wanted == "auto":
            return "nf4" if self.kind == "cuda" else "none"
        return wanted

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def avoids_fp16(self) -> bool:
        """Whether it computes in fp32 although it would take fp16 by itself."""
        return self.dtype == torch.float32 and choose_device().dtype == torch.float16

    def autocast(self) -> torch.autocast:
        """Mixed precision, for a model whose trained weights are float32."""
        is_mixed = self.dtype != torch.float32
        return torch.autocast(self.kind, self.dtype if is_mixed else None, enabled=is_mixed)

    def wait(self) -> None:
        """Wait until the device has done its queued work."""
        if self.kind == "cuda":
            torch.cuda.synchronize()

    def free_bytes(self) -> int:
        gc.collect()  # 4-bit weights are in a reference cycle, so they outlive the last use of their model
        if self.kind == "cuda":
            torch.cuda.empty_cache()  # or a model that this process has finished with would count as used
            return torch.cuda.mem_get_info()[0]
        return min([psutil.virtual_memory().available, *container_headroom()])

    def used_bytes(self) -> int:
        """What this process holds now, counted as `peak_bytes` counts."""
        return torch.cuda.memory_allocated() if self.kind == "cuda" else psutil.Process().memory_info().rss

    def reset_peak(self) -> None:
        """Forget the peak of what this process has done so far."""
        if self.kind == "cuda":
            torch.cuda.reset_peak_memory_stats()
        with suppress(OSError):  # only Linux has this
            Path("/proc/self/clear_refs").write_text("5")

    def peak_bytes(self) -> int:
        if self.kind == "cuda":
            return torch.cuda.max_memory_allocated()
        # getrusage would do, but on Linux it starts a child process at its parent's peak.
        status = Path("/proc/self/status")
        if status.exists():
            return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024
        return self.used_bytes()


CPU = Device("cpu", torch.float32)


def choose_device() -> Device:
    """CUDA if a test matmul succeeds, and otherwise the CPU. This build of torch may not support a visible GPU."""
    if not torch.cuda.is_available():
        return CPU
    try:
        ones = torch.ones(8, 8, device="cuda")
        (ones @ ones).sum().item()
    except (RuntimeError, AssertionError) as error:
        logger.warning("Using the CPU, because a product on the GPU failed: %s", brief(error))
        return CPU
    # An H100 would prefer cuDNN's attention, which plans anew for each length, and no two rows here have the same.
    torch.backends.cuda.enable_cudnn_sdp(False)
    properties = torch.cuda.get_device_properties()
    return Device.gpu(
        has_bf16=torch.cuda.is_bf16_supported(including_emulation=False),
        shared_memory=getattr(properties, "shared_memory_per_block_optin", 0),  # which AMD's GPUs do not report
    )


def training_device(precision: Precision, resumed_in: str | None = None) -> Device:
    """The device and dtype to train in. On a CPU, "auto" picks bf16 only if it measures faster than fp32.

    A resumed run keeps its earlier dtype, since a new measurement might come out differently.
    """
    device = choose_device()
    if precision != "auto":
        return device.in_precision(precision)
    if device.dtype == torch.float16 and resumed_in == "float32":
        return device.in_precision("fp32")
    if device != CPU or not _cpu_has_bf16():
        return device
    takes_bf16 = resumed_in == "bfloat16" if resumed_in else _is_bf16_faster()
    return device.in_precision("bf16") if takes_bf16 else device


def _cpu_has_bf16() -> bool:
    """Without the instructions, or barred from them, oneDNN emulates bf16, which is far slower. macOS has no oneDNN."""
    has_instructions = any(map(torch.cpu.get_capabilities().get, ("amx_bf16", "avx512_bf16", "bf16")))
    return has_instructions and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _is_bf16_faster() -> bool:
    """The instructions alone do not settle it: their speed differs from one design of CPU to the next."""
    return product_seconds(torch.float32) > _LEAST_BF16_GAIN * product_seconds(torch.bfloat16)


def product_seconds(dtype: torch.dtype) -> float:
    """The time of a linear layer's forward and backward matmul on the CPU. The best of 10, to reduce noise."""
    x, weight = torch.ones(512, 1024, dtype=dtype), torch.ones(1024, 1024, dtype=dtype)
    return min(timeit.repeat(lambda: x @ weight.T @ weight, number=1, repeat=10))


def container_headroom(mount: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> list[int]:
    """The bytes left under each cgroup limit (v2 or v1) that applies to this process."""
    headroom = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            top = mount
            limit = "memory.max"
            usage = "memory.current"
            cache = "inactive_file"
        elif "memory" in controllers.split(","):
            top = mount / "memory"
            limit = "memory.limit_in_bytes"
            usage = "memory.usage_in_bytes"
            cache = "total_inactive_file"
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (top / part for part in (own, *own.parents)):
            if (folder / limit).exists() and (ceiling := (folder / limit).read_text().strip()) != "max":
                statistics = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage).read_text()) - int(statistics.get(cache, 0))
                headroom.append(max(0, int(ceiling) - used))
    return headroom
