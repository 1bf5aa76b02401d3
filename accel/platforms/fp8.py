"""What quantising and dequantising depend on the device for: its float8 dtype, and its kernels."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from ..base import torch_internals
from ..tensors import dtypes, float8, minifloat, nvfp4
from . import registry
from .platform import Platform


@functools.cache
def _native_dtype(platform: Platform, device: torch.device) -> torch.dtype | None:
    return platform.fp8_dtype(device)


def is_native(platform: Platform, device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether `dtype` is the device's own float8 dtype, which its kernels can write."""
    return dtype is _native_dtype(platform, device)


def dtype_for(device: torch.device, out_dtype: Any) -> torch.dtype:
    """Validates `out_dtype` as float8 or NVFP4, and returns it. None is the device's own float8."""
    if out_dtype is None:
        out_dtype = _native_dtype(registry.platform_of_tensors(device.type), device)
        if out_dtype is None:
            raise ValueError(f"{device} has no float8 dtype of its own: pass out_dtype")
    if not isinstance(out_dtype, torch.dtype) or out_dtype not in (*dtypes.FLOAT8, nvfp4.DTYPE):
        raise TypeError(
            f"with a scale, out_dtype must be a float8 dtype or {nvfp4.DTYPE}, not {out_dtype!r}"
        )
    return out_dtype


def dequantize(values: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Multiplies float8 `values` by `scale`, giving `dtype`. Without a scale, does nothing."""
    if scale is None:
        return values
    can_cast = _has_float8(values.device)
    wide = (
        values.float()
        if can_cast
        else minifloat.decode_float8(values.view(torch.uint8), values.dtype)
    )
    return (wide * scale.view(())).to(dtype)


def encode_nvfp4(values: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Does what `nvfp4.encode` does, with the platform's kernel if it has one."""
    if torch_internals.is_transforming():
        return nvfp4.encode(values, scale)
    return registry.platform_of_tensors(values.device.type)._encode_nvfp4(values, scale)


@torch_internals.constant_to_compiler
def _has_float8(device: torch.device) -> bool:
    return _native_dtype(registry.platform_of_tensors(device.type), device) is not None


def result_dtype(like: Tensor, scale: Any, out_dtype: Any) -> torch.dtype | None:
    """Returns the result's dtype for the input `like`, or None if an argument is invalid.

    That is a quantised dtype if there is a `scale`, and the dtype of `like` otherwise. This
    function reports bad arguments without raising, so that torch.compile can trace it.
    """
    if scale is None:
        return like.dtype if out_dtype is None or out_dtype == like.dtype else None
    return _dtype_or_none(like.device, out_dtype) if float8.fits(like, scale) else None


@torch_internals.constant_to_compiler
def _dtype_or_none(device: torch.device, out_dtype: object) -> torch.dtype | None:
    with contextlib.suppress(TypeError, ValueError):
        return dtype_for(device, out_dtype)
    return None
