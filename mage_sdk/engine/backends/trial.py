"""Tells whether a quick backend can serve a model, by what the model does and not by its name."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from random import Random
from typing import Any, override

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mage_sdk.engine.scheduling.packing import right_padded

TOLERANCE = 0.003
"""Of a position's logits, relative to their spread. It is far above rounding, and allows for TF32."""
NARROW = (torch.bfloat16, torch.float16)
_NEED_NO_COPY = ("__get__", "__getitem__", "__len__", "size", "dim", "numel")


def sample_rows(vocabulary: int) -> list[list[int]]:
    """Return short rows of unlike lengths. Two go on from the start of the first, and two are unrelated."""
    draw = partial(Random(0).choices, range(vocabulary // 8, vocabulary // 2))  # special tokens lie outside
    first = draw(k=3)
    return [first, first[:2] + draw(k=5), first[:1] + draw(k=3), draw(k=5), draw(k=3)]


def plain_logits(model: Any, rows: list[list[int]]) -> list[Tensor]:
    """Return each row's logits at every position, from transformers alone."""
    ids = torch.tensor(right_padded(rows), device=model.device)
    logits = model(input_ids=ids, use_cache=False).logits
    return [own[: len(row)].float() for own, row in zip(logits, rows, strict=True)]


def in_float32(model: Any) -> AbstractContextManager[object]:
    """Let a model compute in float32 in this block, since bfloat16 can hide even wrong positions."""
    return _Widening() if model.dtype in NARROW and not is_quantised(model) else nullcontext()


class _Widening(TorchFunctionMode):
    """Widens each tensor as torch is given it, so that no copy of the whole model is made."""

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _NEED_NO_COPY:
            return func(*args, **kwargs or {})
        return func(*_widened(args), **{name: _widened(value) for name, value in (kwargs or {}).items()})


def _widened(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_widened, value))
    if isinstance(value, Tensor):
        return value.float() if value.dtype in NARROW else value
    return torch.float32 if isinstance(value, torch.dtype) and value in NARROW else value


def logits_differ(found: Tensor, expected: Tensor, model: Any) -> bool:
    """Say whether logits that were computed `in_float32` are further apart than rounding would put them.

    Weights that give no numbers prove nothing here, and get their own error when they play.
    """
    if found.shape != expected.shape or not expected.isfinite().all():
        return found.shape != expected.shape
    errors = relative_errors(*(logits - logits.mean(-1, keepdim=True) for logits in (found, expected)))
    if is_quantised(model):  # its own kernels round, which may send any one token to another expert
        return not errors.median() <= 0.1
    return not errors.max() <= TOLERANCE


def relative_errors(found: Tensor, expected: Tensor) -> Tensor:
    """Return the distance of each vector from the expected one, as a share of that one's length."""
    errors: Tensor = (found.float() - expected.float()).norm(dim=-1) / (expected.float().norm(dim=-1) + 1e-30)
    return errors


def is_quantised(model: Any) -> bool:
    return bool(getattr(model.config, "quantization_config", None))


def cause_of_failure(check: Callable[[], str | None]) -> str | None:
    """Return what `check` says. A model's code may fail in any way when it is used as it did not expect."""
    try:
        with torch.no_grad():
            return check()
    except MemoryError, torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"its code fails there, with {type(error).__name__}: {str(error).partition(chr(10))[0][:120]}"
