"""Chooses the tile sizes, grids and arguments for the kernels in device_attention.py."""

from typing import NamedTuple

import torch
from torch import Tensor

from accel.platforms.attention import AttentionCall
from accel.tensors import dtypes, nvfp4

from ..common.chips import Chip, pdl_settings
from ..common.triton_support import Launch
from . import device_attention

_QUANTIZED_AT_ONCE = 2048
_FEWEST_QUERIES, _NARROWEST_SLICE = 16, 32
# Up to this many keys, a second kernel to combine splits costs more than splitting saves.
_MOST_UNSPLIT = 512
# How many keys one program reads. Long runs leave SMs idle at the end.
_SHORTEST_SPAN, _LONGEST_SPAN, _MOST_SPLITS = 64, 8192, 64
# How many programs with tiles of 64 keys fit on one SM.
_RESIDENT = 4


class Tile(NamedTuple):
    """How many query rows one program handles, and how many keys it reads per loop iteration."""

    queries: int
    keys: int
    #: Triton's `num_stages`: the depth of the loop's software pipeline.
    stages: int
    #: The number of programs among which the columns of v are split.
    slices: int = 1
    #: The number of programs among which the keys are split.
    splits: int = 1
    warps: int = 4


def tile_for(call: AttentionCall, chip: Chip) -> Tile:
    """Returns the tile sizes for `call`. The choices come from measurements.

    One SM has limited memory bandwidth, so a small call is split into many programs.
    """
    (batch, heads, length, size), (_, key_heads, keys, _) = call.q.shape, call.k.shape
    rows, seen = length * heads // key_heads, min(keys, length) if call.is_causal else keys
    programs = batch * key_heads * -(-rows // _FEWEST_QUERIES)
    is_ample = chip.has_ample_memory
    if rows > _FEWEST_QUERIES and programs > 2 * chip.processors:
        return Tile(64, 64, 2 + is_ample)
    if seen > _MOST_UNSPLIT or (rows <= _FEWEST_QUERIES and programs > chip.processors):
        return _tile_for_a_cache(call, chip, programs, seen)
    if rows > _FEWEST_QUERIES or not is_ample:
        return Tile(_FEWEST_QUERIES, 64, 2 + is_ample)
    most = min(chip.processors // programs, max(1, size // _NARROWEST_SLICE))
    return Tile(_FEWEST_QUERIES, 128, 3, 1 << most.bit_length() - 1)


def _tile_for_a_cache(call: AttentionCall, chip: Chip, programs: int, keys: int) -> Tile:
    """Returns the tile for a call that is limited by reading its keys and values."""
    is_ample, is_float8 = chip.has_ample_memory, call.k_scale is not None
    most = min(keys // _SHORTEST_SPAN, _MOST_SPLITS) if keys > _MOST_UNSPLIT else 1
    splits = min(chip.processors // programs, most)
    if splits and keys <= splits * (128 if is_float8 else 256):
        return Tile(_FEWEST_QUERIES, 64, 2 + is_ample, splits=splits)
    # Converting float8 keeps a program busy, so an SM needs several to use its bandwidth.
    if splits * programs > chip.processors * 3 // 4 and is_ample and not is_float8:
        return Tile(_FEWEST_QUERIES, 128, 3, splits=splits)
    splits = min(max(_RESIDENT * chip.processors // programs, -(-keys // _LONGEST_SPAN)), most)
    if is_float8 and is_ample:
        return Tile(_FEWEST_QUERIES, 64, 3, splits=splits, warps=2)
    return Tile(_FEWEST_QUERIES, 64, 2, splits=splits)


def partials_for(call: AttentionCall, tile: Tile) -> int:
    """Returns how many float32 values the splits' partial results take."""
    batch, heads, length, size = call.q.shape
    record: int = size + device_attention.RECORD_TAIL.value
    return batch * heads * length * tile.splits * record


def attention(
    call: AttentionCall,
    outs: tuple[Tensor | None, Tensor | None],
    partials: Tensor | None,
    tile: Tile,
    chip: Chip,
) -> Launch:
    """Returns the attention kernel's launch. It writes `partials` if there are any, or `outs`.

    `outs` is the result and its NVFP4 block scales, if any, laid out as by `heads.new_result`.
    """
    q, k, v, mask = *call[:3], call.attn_mask
    (batch, heads, length, _), (_, key_heads, keys, _) = q.shape, k.shape
    blocks = -(-length * (heads // key_heads) // tile.queries)
    span = (
        -(-(min(keys, length) if call.is_causal else keys) // (tile.splits * tile.keys)) * tile.keys
    )
    results = (call.output_scale, *outs) if partials is None else (None, None, None)
    tensors = q, k, v, mask, call.k_scale, call.v_scale, *results, partials
    strides = *(_strides(tensor)[:3] for tensor in (q, k, v)), _strides(q if mask is None else mask)
    arguments = *tensors, *strides, key_heads, length, keys, span, tile.splits, call.scale
    settings = {
        "SHARE": heads // key_heads,
        "IS_CAUSAL": call.is_causal,
        "QUERIES": tile.queries,
        "KEYS": tile.keys,
        "SLICES": tile.slices,
        "num_stages": tile.stages,
        "num_warps": tile.warps,
    }
    programs = batch * key_heads * blocks * tile.slices * tile.splits
    return Launch(device_attention.attention, programs, arguments, settings | _shared(call, chip))


def combine(
    call: AttentionCall,
    outs: tuple[Tensor | None, Tensor | None],
    partials: Tensor,
    tile: Tile,
    chip: Chip,
) -> Launch:
    """Returns the launch of the kernel that turns `partials` into `outs`."""
    settings = {
        "IS_FLOAT16": call.q.dtype is torch.float16,
        "IS_ADDITIVE": call.attn_mask is not None and call.attn_mask.is_floating_point(),
        # Few sizes, so that a growing cache seldom waits for the compiler.
        "SPLITS": 16 if tile.splits <= 16 else _MOST_SPLITS,
    }
    arguments = partials, call.output_scale, *outs, tile.splits
    programs = call.q.shape[:3].numel()
    return Launch(device_attention.combine, programs, arguments, settings | _shared(call, chip))


def _shared(call: AttentionCall, chip: Chip) -> dict[str, object]:
    """Returns the settings that both of attention's kernels have."""
    is_float8 = call.out_dtype in dtypes.FLOAT8
    return {
        "SIZE": call.q.shape[3],
        "FP8_MAX": torch.finfo(call.out_dtype).max if is_float8 else 0.0,
        "enable_fp_fusion": True,
        **pdl_settings(chip.supports_pdl),
    }


def encode_nvfp4(values: Tensor, scale: Tensor, packed: Tensor, block_scales: Tensor) -> Launch:
    """Returns the launch of the kernel that encodes the contiguous `values`."""
    arguments = values, scale, packed, block_scales, values.numel()
    settings = {"ROWS": _QUANTIZED_AT_ONCE // nvfp4.BLOCK, "enable_fp_fusion": False}
    programs = -(-values.numel() // _QUANTIZED_AT_ONCE)
    return Launch(device_attention.encode_nvfp4, programs, arguments, settings)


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
    arguments = values, scale, out, _strides(values)[:3], length
    return Launch(device_attention.quantize, programs, arguments, settings)


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """Returns the strides, with 0 for any dimension of size 1.

    Such a dimension is broadcast, or its stride is never used. An odd one would stop Triton from
    vectorising its loads.
    """
    return tuple(
        step * (size > 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
