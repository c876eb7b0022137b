"""The GPUs that tunegate can plan for without having one."""

from dataclasses import dataclass

_GIB, _KIB = 2**30, 2**10
CONTEXT_BYTES = int(0.6 * _GIB)
"""What CUDA itself takes on the GPU for each process."""


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int
    """The bytes that CUDA reports, which are fewer than the data sheet's."""
    has_bf16: bool
    shared_memory: int
    """The most bytes that one block of threads can have."""


GPUS = {
    "t4": Gpu("T4", int(14.5 * _GIB), has_bf16=False, shared_memory=64 * _KIB),
    "l4": Gpu("L4", int(21.9 * _GIB), has_bf16=True, shared_memory=99 * _KIB),
    "h100": Gpu("H100", int(79.1 * _GIB), has_bf16=True, shared_memory=227 * _KIB),
}
