"""Validates the arguments of `accel.attention`, and the result that a backend returns."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base import torch_internals
from ..errors import PlatformError
from ..platforms import fp8
from ..platforms.attention import AttentionCall
from ..tensors import arguments, dtypes, float8, nvfp4
from . import masks

#: The dtypes that autocast casts for torch's own attention. It leaves float64 alone.
CASTABLE = (torch.float16, torch.bfloat16, torch.float32)
_DTYPES = (*CASTABLE, torch.float64)


class Arguments(NamedTuple):
    """What a user passed to `accel.attention`, unchecked."""

    q: Any
    k: Any
    v: Any
    is_causal: Any
    scale: Any
    output_scale: Any
    out_dtype: Any
    backend: Any
    attn_mask: Any
    k_scale: Any
    v_scale: Any


def call_for(given: Arguments) -> AttentionCall:
    """Validates the arguments, applies autocast and the defaults, and builds the AttentionCall.

    For an NVFP4 result, the call is that of the attention alone.
    """
    if given.backend is not None and not isinstance(given.backend, str):
        raise TypeError(f"backend must be a name, such as 'math', not {given.backend!r}")
    tensors = {"q": given.q, "k": given.k, "v": given.v}
    if given.attn_mask is not None and not masks.is_causal_bias(given.attn_mask):
        tensors["attn_mask"] = given.attn_mask
    for name, tensor in tensors.items():
        if not torch_internals.is_transformed(tensor):
            arguments.check_operand(name, tensor, "attend to")
    given = autocast(given)
    if error := problem(given):
        raise error[0](error[1].format(**given._asdict()))

    q, k, v, output_scale, out_dtype = (
        given.q,
        given.k,
        given.v,
        given.output_scale,
        given.out_dtype,
    )
    if output_scale is not None:
        out_dtype = fp8.dtype_for(q.device, out_dtype)
        output_scale = float8.scale_for(q, output_scale, "output_scale")
    elif out_dtype is not None and out_dtype is not q.dtype:
        raise ValueError(f"out_dtype={out_dtype} needs output_scale, or must be q's dtype")
    if output_scale is None or out_dtype is nvfp4.DTYPE:
        output_scale, out_dtype = None, q.dtype
    mask, is_causal = masks.resolve(q, k, given.attn_mask, given.is_causal)
    k_scale = None if given.k_scale is None else float8.scale_for(q, given.k_scale, "k_scale")
    v_scale = None if given.v_scale is None else float8.scale_for(q, given.v_scale, "v_scale")
    scale = q.shape[3] ** -0.5 if given.scale is None else float(given.scale)
    tracked = arguments.needs_gradient(q, k, v, output_scale, mask, k_scale, v_scale)
    added = mask, k_scale, v_scale, torch_internals.is_transforming()
    return AttentionCall(q, k, v, is_causal, scale, output_scale, out_dtype, tracked, *added)


def autocast(given: Arguments) -> Arguments:
    """Casts q, k, v and an additive mask, as autocast does for torch's attention."""
    mask = given.attn_mask
    is_plain = isinstance(mask, Tensor) and not masks.is_causal_bias(mask)
    q, k, v, *rest = arguments.as_autocast([*given[:3], *[mask] * is_plain], CASTABLE)
    return Arguments(q, k, v, *given[3:8], rest[0] if rest else mask, *given[9:])


def is_cast(given: Arguments) -> bool:
    """Returns whether `autocast` changes any of the arguments."""
    return any(old is not new for old, new in zip(given, autocast(given), strict=True))


def problem(given: Arguments) -> tuple[type[Exception], str] | None:
    """Returns (exception type, message template) for the first invalid argument, or None.

    The caller fills in the template with `str.format` and raises. This function does neither, so
    that torch.compile can trace it.
    """
    q, k, v, is_causal, scale = given[:5]
    shapes = "not {q.shape}, {k.shape} and {v.shape}"
    if q.ndim != 4 or k.ndim != 4 or v.ndim != 4:
        return ValueError, "q, k and v must be [batch, heads, length, head size], " + shapes
    allowed = q.dtype, *dtypes.FLOAT8
    if q.dtype not in _DTYPES or k.dtype not in allowed or v.dtype not in allowed:
        return TypeError, (
            "q, k and v must all be float16, bfloat16, float32 or float64, except that k and v may"
            " be float8, not {q.dtype}, {k.dtype} and {v.dtype}"
        )
    if (k.dtype == q.dtype) != (given.k_scale is None):
        return ValueError, "pass k_scale if, and only if, k is float8: k is {k.dtype}"
    if (v.dtype == q.dtype) != (given.v_scale is None):
        return ValueError, "pass v_scale if, and only if, v is float8: v is {v.dtype}"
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
    if given.out_dtype is nvfp4.DTYPE and v.shape[3] % nvfp4.BLOCK:
        return ValueError, "for NVFP4, v's head size must be a multiple of 16, not {v.shape[3]}"
    return masks.problem(q, k, given.attn_mask, is_causal)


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
