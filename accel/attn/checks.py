"""Validates the arguments of `accel.attention`, and the result that a backend returns."""

import math
from typing import Any

import torch
from torch import Tensor

from ..errors import PlatformError
from ..platforms import fp8
from ..platforms.attention import AttentionCall
from ..tensors import arguments, float8

#: The dtypes that autocast casts for torch's own attention. It leaves float64 alone.
CASTABLE = (torch.float16, torch.bfloat16, torch.float32)
_DTYPES = (*CASTABLE, torch.float64)


def call_for(
    q: Any, k: Any, v: Any, is_causal: Any, scale: Any, output_scale: Any, out_dtype: Any
) -> AttentionCall:
    """Validates the arguments, applies autocast and the defaults, and builds the AttentionCall."""
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        arguments.check_operand(name, tensor, "attend to")
    q, k, v = arguments.as_autocast([q, k, v], CASTABLE)
    if error := problem(q, k, v, is_causal, scale):
        raise error[0](error[1].format(q=q, k=k, v=v, is_causal=is_causal, scale=scale))
    if output_scale is not None:
        out_dtype = fp8.dtype_for(q.device, out_dtype)
        output_scale = float8.scale_for(q, output_scale, "output_scale")
    elif out_dtype is None or out_dtype is q.dtype:
        out_dtype = q.dtype
    else:
        raise ValueError(f"out_dtype={out_dtype} needs output_scale, or must be q's dtype")
    scale = q.shape[3] ** -0.5 if scale is None else float(scale)
    tracked = arguments.needs_gradient(q, k, v, output_scale)
    return AttentionCall(q, k, v, is_causal, scale, output_scale, out_dtype, tracked)


def problem(
    q: Tensor, k: Tensor, v: Tensor, is_causal: Any, scale: Any
) -> tuple[type[Exception], str] | None:
    """Returns (exception type, message template) for the first invalid argument, or None.

    The caller fills in the template with `str.format` and raises. This function does neither, so
    that torch.compile can trace it.
    """
    shapes = "not {q.shape}, {k.shape} and {v.shape}"
    if q.ndim != 4 or k.ndim != 4 or v.ndim != 4:
        return ValueError, "q, k and v must be [batch, heads, length, head size], " + shapes
    if q.dtype not in _DTYPES or k.dtype != q.dtype or v.dtype != q.dtype:
        return TypeError, (
            "q, k and v must all be float16, bfloat16, float32 or float64,"
            " not {q.dtype}, {k.dtype} and {v.dtype}"
        )
    if k.device != q.device or v.device != q.device:
        return TypeError, "q, k and v are on different devices: {q.device}, {k.device}, {v.device}"
    (batch, heads, _, size), keys = q.shape, k.shape
    if keys[0] != batch or keys[3] != size or size == 0:
        return ValueError, "q and k must share one batch size and one head size above 0, " + shapes
    if keys[:3] != v.shape[:3]:
        return ValueError, "k and v may differ only in head size, " + shapes
    if keys[1] == 0 or heads % keys[1] != 0:
        return ValueError, "the heads of k and v must divide those of q, " + shapes
    if not isinstance(is_causal, bool):
        return TypeError, "is_causal must be True or False, not {is_causal!r}"
    if scale is not None and not arguments.is_number(scale):
        return TypeError, "scale must be a Python number, not {scale!r}"
    if scale is not None and not 0 < scale < math.inf:
        return ValueError, "scale must be positive and finite, not {scale}"
    return None


def check_backend(backend: object) -> None:
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f"backend must be a name, such as 'math', not {backend!r}")


def checked_result(result: object, call: AttentionCall, backend: str) -> Tensor:
    """Returns a backend's `result`. Raises PlatformError if its shape, dtype or device is wrong.

    Compiled code assumes these properties, and would silently misread a tensor that lacks them.
    """
    q = call.q
    shape, dtypes = (*q.shape[:3], call.v.shape[3]), (call.out_dtype, q.dtype)
    if not isinstance(result, Tensor):
        found = type(result).__name__
    elif result.shape != shape or result.dtype not in dtypes or result.device != q.device:
        found = f"{result.dtype} {tuple(result.shape)} on {result.device}"
    else:
        return result
    raise PlatformError(
        f"attention backend {backend!r} returned {found}, not {dtypes[0]} {shape} on {q.device}"
    )
