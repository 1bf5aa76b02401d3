"""Encodes and decodes NVFP4 in plain torch. docs/fusion.md describes the format.

Everything here takes and returns the codes as uint8, and needs no float8 or float4 arithmetic. The
operations and their order are those that give torchao's bytes.
"""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from . import minifloat

DTYPE, SCALES_DTYPE = torch.float4_e2m1fn_x2, torch.float8_e4m3fn
#: How many consecutive values share a scale.
BLOCK = 16
#: A function that gives the bytes that `encode` does.
Encoder: TypeAlias = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

_LARGEST = 6.0
_LEAST_SCALE, _MOST_SCALE = 2.0**-6, 448.0
# The midpoints between neighbouring values. A tie goes to the even code.
_TIES_DOWN, _TIES_UP = (0.25, 1.25, 2.5, 5.0), (0.75, 1.75, 3.5)
# A tile of swizzled scales.
_TILE_ROWS, _TILE_COLUMNS = 128, 4


def encode(values: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the contiguous codes of `values`, two in a byte, and of their blocks' scales."""
    blocks = values.detach().float().unflatten(-1, (values.shape[-1] // BLOCK, BLOCK))
    # A scale of 0 comes from data that is all zero, and the reciprocal below must stay finite.
    scale = scale.detach().view(()).clamp(min=2.0**-100)
    # The divisor is a tensor because a GPU multiplies by the reciprocal of a plain number.
    wanted = blocks.abs().amax(-1) / scale.new_full((), _LARGEST) / scale
    bits = wanted.clamp(_LEAST_SCALE, _MOST_SCALE).view(torch.int32)
    rounded = bits + 0x7FFFF + (bits >> 20 & 1) >> 20
    is_nan = wanted.isnan()
    scale_codes = (rounded - (127 - 7 << 3)).masked_fill(is_nan, 0x7F).to(torch.uint8)

    scaled = blocks * (scale.reciprocal() / (rounded << 20).view(torch.float32))[..., None]
    size = scaled.abs()
    codes = (scaled.view(torch.int32) < 0).to(torch.uint8) * 8
    for step in (*(size > tie for tie in _TIES_DOWN), *(size >= tie for tie in _TIES_UP)):
        codes += step
    codes = codes.masked_fill(is_nan[..., None], 0).flatten(-2)
    return (codes[..., ::2] + codes[..., 1::2] * 16).contiguous(), scale_codes.contiguous()


def decode(packed: Tensor, scale_codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    codes = torch.stack([packed & 15, packed >> 4], -1).view(*scale_codes.shape, BLOCK)
    scales = minifloat.decode_float8(scale_codes, SCALES_DTYPE) * scale.view(())
    return (minifloat.decode(codes, minifloat.E2M1) * scales[..., None]).flatten(-2).to(dtype)


def typed(packed: Tensor, scale_codes: Tensor) -> tuple[Tensor, Tensor]:
    """Gives the results of `encode` the dtypes that users see."""
    return packed.view(DTYPE), scale_codes.view(SCALES_DTYPE)


def empty(like: Tensor) -> tuple[Tensor, Tensor]:
    """Allocates what `encode` returns for `like`."""
    *rows, width = like.shape
    packed, scales = (like.new_empty(*rows, width // n, dtype=torch.uint8) for n in (2, BLOCK))
    return packed, scales


def swizzled_shape(rows: int, columns: int) -> tuple[int, int]:
    return -(-rows // _TILE_ROWS) * _TILE_ROWS, -(-columns // _TILE_COLUMNS) * _TILE_COLUMNS


def swizzle(scales: Tensor) -> Tensor:
    """Pads a matrix of scales to whole tiles, and orders each as Blackwell's matmuls read it.

    Within a tile, rows r, r + 32, r + 64 and r + 96 are adjacent.
    """
    rows, columns = swizzled_shape(*scales.shape)
    padded = functional.pad(scales, (0, columns - scales.shape[1], 0, rows - scales.shape[0]))
    tiles = padded.view(rows // _TILE_ROWS, 4, 32, columns // _TILE_COLUMNS, _TILE_COLUMNS)
    return tiles.transpose(1, 3).reshape(rows, columns)


def unswizzle(scales: Tensor, rows: int, columns: int) -> Tensor:
    high, wide = swizzled_shape(rows, columns)
    tiles = scales.reshape(high // _TILE_ROWS, wide // _TILE_COLUMNS, 32, 4, _TILE_COLUMNS)
    return tiles.transpose(1, 3).reshape(high, wide)[:rows, :columns]
