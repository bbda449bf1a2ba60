"""The device and the precision that torch works in."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mmsub._util.device_names import chosen_device
from mmsub._util.errors import MmsubError

# cuBLAS repeats its results only with a fixed workspace, and reads this when it starts.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def pick_device(in_files: str) -> torch.device:
    name = chosen_device(in_files)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        found = f"its last GPU is cuda:{count - 1}" if count else "torch finds no GPU"
        raise MmsubError(
            f"This machine is asked to use {name}, and {found}. Give --device auto, or write "
            "`device: auto` in the data file."
        )
    return device


def quickest_type(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. Emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


@contextmanager
def repeatably(*, strict: bool = True) -> Iterator[None]:
    """Deterministic algorithms, and float32 that is not TF32. The caller's settings come back.

    Unless it is `strict`, an operation with no deterministic algorithm is only warned about.
    """
    tuning = torch.utils.deterministic
    mode, precision = torch.get_deterministic_debug_mode(), torch.get_float32_matmul_precision()
    filling = tuning.fill_uninitialized_memory  # type: ignore[attr-defined]
    # The same as `use_deterministic_algorithms`, which takes seconds to import the compiler.
    torch.set_deterministic_debug_mode("error" if strict else "warn")
    torch.set_float32_matmul_precision("highest")
    tuning.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        with torch.backends.cudnn.flags(
            enabled=True, benchmark=False, deterministic=True, allow_tf32=False
        ):
            yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        torch.set_float32_matmul_precision(precision)
        tuning.fill_uninitialized_memory = filling  # type: ignore[attr-defined]
