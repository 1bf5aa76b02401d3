"""The public `quantize_nvfp4` and `dequantize_nvfp4`."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..platforms import fp8
from ..tensors import arguments, float8, nvfp4

_WIDE = torch.float16, torch.bfloat16, torch.float32, torch.float64


def quantize_nvfp4(
    x: Tensor, scale: Tensor | float, *, swizzle: bool = False
) -> tuple[Tensor, Tensor]:
    """Quantises `x` to NVFP4 along its last dimension, whose size n must be a multiple of 16.

    Returns `(packed, block_scales)`: float4_e2m1fn_x2 of shape [..., n / 2], and float8_e4m3fn of
    shape [..., n / 16]. Autograd does not track them.

    - `scale`: divides `x`, usually by `amax / 2688`. A positive number, or a one-element float32
      tensor on the same device.
    - `swizzle`: returns the block scales as a padded matrix, in the order of Blackwell's matmuls.
    """
    _check("x", x, _WIDE, nvfp4.BLOCK)
    arguments.check_bool("swizzle", swizzle)
    scale = _scale_for(x, scale)
    if is_dynamo_compiling():
        from . import traced  # noqa: F401 - it registers the operator, which the passes look for

        packed, scales = torch.ops.accel.quantize_nvfp4(x.detach(), scale.detach())
    else:
        packed, scales = fp8.encode_nvfp4(x, scale)
    if swizzle:
        scales = nvfp4.swizzle(scales.view(math.prod(x.shape[:-1]), scales.shape[-1]))
    return nvfp4.typed(packed, scales)


def dequantize_nvfp4(
    packed: Tensor,
    block_scales: Tensor,
    scale: Tensor | float,
    dtype: torch.dtype = torch.float32,
    *,
    swizzle: bool = False,
) -> Tensor:
    """Returns the values that the results of `quantize_nvfp4` stand for. `packed` may be uint8."""
    _check("packed", packed, (nvfp4.DTYPE, torch.uint8), nvfp4.BLOCK // 2)
    _check("block_scales", block_scales, (nvfp4.SCALES_DTYPE,), 1)
    arguments.check_bool("swizzle", swizzle)
    if dtype not in _WIDE:
        raise TypeError(f"dtype must be float16, bfloat16, float32 or float64, not {dtype!r}")
    if block_scales.device != packed.device:
        raise TypeError(f"packed is on {packed.device}, and block_scales on {block_scales.device}")
    *others, width = packed.shape
    rows, columns = math.prod(others), 2 * width // nvfp4.BLOCK
    shape = nvfp4.swizzled_shape(rows, columns) if swizzle else (*others, columns)
    # Other libraries keep swizzled scales flat.
    if tuple(block_scales.shape) not in (shape, *[(math.prod(shape),)] * swizzle):
        raise ValueError(
            f"block_scales must have shape {shape} for packed of {tuple(packed.shape)} and"
            f" swizzle={swizzle}, not {tuple(block_scales.shape)}"
        )
    codes = block_scales.view(torch.uint8)
    if swizzle:
        codes = nvfp4.unswizzle(codes, rows, columns).reshape(*others, columns)
    return nvfp4.decode(packed.view(torch.uint8), codes, _scale_for(packed, scale), dtype)


def _check(name: str, value: Any, dtypes: tuple[torch.dtype, ...], multiple: int) -> None:
    if not isinstance(value, Tensor) or value.dtype not in dtypes:
        found = getattr(value, "dtype", type(value).__name__)
        raise TypeError(f"{name} must be a tensor of {' or '.join(map(str, dtypes))}, not {found}")
    if not is_dynamo_compiling() and value.dtype != nvfp4.DTYPE:
        arguments.check_tensor(value, "convert")
    if not value.ndim or value.shape[-1] % multiple:
        raise ValueError(
            f"the last dimension of {name} must be a multiple of {multiple}, as NVFP4 scales blocks"
            f" of {nvfp4.BLOCK} values, but its shape is {tuple(value.shape)}"
        )


def _scale_for(like: Tensor, scale: Any) -> Tensor:
    # The compiler cannot trace the full check, which then runs only to raise its error.
    if is_dynamo_compiling() and float8.fits(like, scale):
        tensor: Tensor = float8.as_tensor(like, scale)
        return tensor
    return float8.scale_for(like, scale)
