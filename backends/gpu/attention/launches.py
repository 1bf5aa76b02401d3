"""Chooses the tile sizes, grids and arguments for the kernels in device_attention.py."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from accel.platforms.attention import AttentionCall

from ..common.triton_support import Launch
from . import device_attention

_QUANTIZED_AT_ONCE = 2048
_FEWEST_QUERIES, _NARROWEST_SLICE = 16, 32
_AMPLE_SHARED_BYTES = 160 << 10


class Chip(NamedTuple):
    """The GPU properties that determine the attention kernel's tile sizes."""

    #: The number of SMs (compute units on AMD).
    processors: int
    #: The most shared memory that one program can use.
    shared_bytes: int


class Tile(NamedTuple):
    """How many query rows one program handles, and how many keys it reads per loop iteration."""

    queries: int
    keys: int
    #: Triton's `num_stages`: the depth of the loop's software pipeline.
    stages: int
    #: The number of programs among which the columns of v are split.
    slices: int = 1


@functools.cache
def chip(device: torch.device) -> Chip:
    gpu = torch.cuda.get_device_properties(device)
    return Chip(gpu.multi_processor_count, getattr(gpu, "shared_memory_per_block_optin", 64 << 10))


def tile_for(call: AttentionCall, chip: Chip) -> Tile:
    """Returns the tile sizes for `call`. The choices come from measurements.

    One SM has limited memory bandwidth, so a small call is split into many programs.
    """
    (batch, heads, length, size), key_heads = call.q.shape, call.k.shape[1]
    rows = length * heads // key_heads
    programs = batch * key_heads * -(-rows // _FEWEST_QUERIES)
    is_ample = chip.shared_bytes > _AMPLE_SHARED_BYTES
    if rows > _FEWEST_QUERIES:
        return Tile(_FEWEST_QUERIES if programs <= 2 * chip.processors else 64, 64, 2 + is_ample)
    if programs > chip.processors or not is_ample:
        return Tile(_FEWEST_QUERIES, 64, 2 + is_ample)
    most = min(chip.processors // programs, max(1, size // _NARROWEST_SLICE))
    return Tile(_FEWEST_QUERIES, 128, 3, 1 << most.bit_length() - 1)


def attention(call: AttentionCall, out: Tensor, tile: Tile) -> Launch:
    """Returns the attention kernel's launch. `out` must come from `heads.new_result`."""
    q, k, v = call[:3]
    (batch, heads, length, size), (_, key_heads, keys, _) = q.shape, k.shape
    blocks = -(-length * (heads // key_heads) // tile.queries)
    strides = _strides(q), _strides(k), _strides(v)
    arguments = q, k, v, call.output_scale, out, *strides, key_heads, length, keys
    settings = {
        "SHARE": heads // key_heads,
        "SIZE": size,
        "IS_CAUSAL": call.is_causal,
        "FP8_MAX": 0.0 if call.output_scale is None else torch.finfo(out.dtype).max,
        "QUERIES": tile.queries,
        "KEYS": tile.keys,
        "SLICES": tile.slices,
        "num_stages": tile.stages,
        "enable_fp_fusion": True,
    }
    programs, factor = batch * key_heads * blocks * tile.slices, call.scale * math.log2(math.e)
    return Launch(device_attention.attention, programs, (*arguments, factor), settings)


def quantize(values: Tensor, scale: Tensor, out: Tensor) -> Launch:
    """Returns the quantisation kernel's launch. `out` must come from `heads.new_result`."""
    batch, heads, length, size = values.shape
    columns = 1 << (size - 1).bit_length()
    rows = max(1, _QUANTIZED_AT_ONCE // columns)
    settings = {
        "HEADS": heads,
        "SIZE": size,
        "FP8_MAX": torch.finfo(out.dtype).max,
        "ROWS": rows,
        "COLUMNS": columns,
        "enable_fp_fusion": False,
    }
    programs = batch * -(-length * heads // rows)
    arguments = values, scale, out, _strides(values), length
    return Launch(device_attention.quantize, programs, arguments, settings)


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """Returns the batch, head and token strides, with 0 for any dimension of size 1.

    The stride of such a dimension is never used and may be odd, which would stop Triton from
    vectorising its loads.
    """
    (batch, heads, length, _), (sequence, head, token, _) = tensor.shape, tensor.stride()
    return sequence * (batch > 1), head * (heads > 1), token * (length > 1)
