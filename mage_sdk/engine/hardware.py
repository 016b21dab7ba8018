"""Picks what suits this machine: the device, the dtype, and the sizes of passes and caches."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch

from mage_sdk.support.errors import MageError

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise MageError(f"the device {name!r} cannot be used: {str(error).splitlines()[0][:200]}") from None


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    # Without these instructions, bfloat16 is emulated at a quarter of float32's speed.
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(features.get("amx_bf16") or features.get("avx512_bf16"))


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    for path in _CONTAINER_LIMITS:  # psutil sees the host's memory
        with suppress(OSError, ValueError):
            free = min(free, int(path.read_text()) - psutil.Process().memory_info().rss)
    return free


def cache_bytes(device: torch.device, cache_mb: float | None) -> int:
    """Return the budget of a KV cache. Unless it is given, it is a quarter of the free memory."""
    return int(cache_mb * 2**20) if cache_mb else free_bytes(device) // 4


def tokens_per_pass(device: torch.device) -> int:
    """Return a size of pass that reaches a matmul's full rate, and still lets new requests join soon."""
    return 8192 if device.type == "cuda" else 512


def block_flops(device: torch.device) -> float:
    """Return the work that the device could do in the time that it takes to start a block of attention."""
    return 1e6 if device.type == "cpu" else 2e9


def indices(numbers: Sequence[int], device: torch.device) -> torch.Tensor:
    """Return `numbers` as a tensor. It goes through numpy, which reads a list several times faster."""
    return torch.from_numpy(np.array(numbers, dtype=np.int64)).to(device)
