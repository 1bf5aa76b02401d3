"""The kernels' grids and arguments."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from accel.attend.interface import AttentionCall

from ..triton_support import Launch
from . import device_attention

_QUANTIZED_AT_ONCE = 1024


class Tile(NamedTuple):
    """How many queries a program has, and how many keys it takes at a time."""

    queries: int
    keys: int
    warps: int
    stages: int


def tile_for(call: AttentionCall, shared_bytes: int) -> Tile:
    rows = call.q.shape[2] * call.q.shape[1] // call.k.shape[1]
    return Tile(16 if rows <= 16 else 64, 64, 4, 2)


def attention(call: AttentionCall, out: Tensor, tile: Tile) -> Launch:
    """`out` is from `new_result`."""
    q, k, v = call[:3]
    (batch, heads, length, size), (_, key_heads, keys, _) = q.shape, k.shape
    blocks = -(-length * (heads // key_heads) // tile.queries)
    strides = _strides(q), _strides(k), _strides(v)
    arguments = q, k, v, call.output_scale, out, *strides, key_heads, length, keys
    settings = {
        "SHARE": heads // key_heads,
        "SIZE": size,
        "IS_CAUSAL": call.is_causal,
        "MOST": 0.0 if call.output_scale is None else torch.finfo(out.dtype).max,
        "QUERIES": tile.queries,
        "KEYS": tile.keys,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }
    programs, factor = batch * key_heads * blocks, call.scale * math.log2(math.e)
    return Launch(device_attention.attention, programs, (*arguments, factor), settings)


def quantize(values: Tensor, scale: Tensor, out: Tensor) -> Launch:
    """`out` is from `new_result`."""
    batch, heads, length, size = values.shape
    columns = 1 << (size - 1).bit_length()
    rows = max(1, _QUANTIZED_AT_ONCE // columns)
    settings = {
        "HEADS": heads,
        "SIZE": size,
        "MOST": torch.finfo(out.dtype).max,
        "ROWS": rows,
        "COLUMNS": columns,
    }
    programs = batch * -(-length * heads // rows)
    arguments = values, scale, out, _strides(values), length
    return Launch(device_attention.quantize, programs, arguments, settings)


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """One that is never used may be odd, and Triton would then read a value at a time."""
    return tuple(tensor.stride(dim) if tensor.shape[dim] > 1 else 0 for dim in range(3))
