"""Chooses the tiles of the kernel in device_matmul.py, and launches it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from accel.tensors import blocks, codecs, traits

from ..attention import launches
from ..common.triton_support import Launch
from . import device_matmul

_prepared: traits.Decisions[Callable[..., None]] = traits.Decisions()


class Tile(NamedTuple):
    #: At least 64. With fewer, Triton would use another instruction, which may round differently.
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# Each list starts with its largest tile.
_TILES = (
    Tile(128, 256, 64, 8, 3),
    Tile(128, 128, 64, 8, 4),
    Tile(128, 64, 128, 8, 4),
    Tile(64, 128, 128, 8, 4),
    Tile(64, 64, 128, 4, 5),
    Tile(64, 32, 128, 4, 6),
)
_TILES_IN_LESS_MEMORY = Tile(128, 128, 32, 8, 2), Tile(64, 64, 64, 4, 2)
# A program holds one tile for each level of its sum. With more values than this, its loop would
# keep moving them between registers and memory.
_MOST_ACCUMULATORS = 48 << 10


def multiply(lefts: Tensor, rights: Tensor, out: Tensor) -> None:
    """Does what `blocks.multiply` does. A row's result does not depend on the other rows either."""
    if lefts.dtype not in codecs.DTYPES or not (lefts.numel() and rights.numel()):
        return blocks.multiply(lefts, rights, out)
    # A view that is negated, or autograd's zeros, would be misread.
    lefts, rights = (t.clone() if t.is_neg() or not t.data_ptr() else t for t in (lefts, rights))
    key = traits.of((lefts, rights, out))
    if (run := _prepared.get(key)) is None:
        tile = tile_for(out.shape, len(lefts) // len(out), lefts.dtype, launches.chip(out.device))
        run = launch(lefts, rights, out, tile).prepare()
        if key is not None:
            _prepared.keep(key, run)
    run(lefts, rights, out)


def tile_for(shape: torch.Size, terms: int, dtype: torch.dtype, chip: launches.Chip) -> Tile:
    """Returns the largest tile that still gives most SMs a program, for sums of `terms`."""
    count, rows, columns = shape
    if dtype is torch.float32:
        return Tile(64, 64, 16, 4 if terms == 1 else 8, 2)
    *tiles, smallest = _TILES if chip.shared_bytes >= 200 << 10 else _TILES_IN_LESS_MEMORY
    for tile in tiles:
        programs = count * -(-rows // tile.rows) * -(-columns // tile.columns)
        fits = tile.rows * tile.columns * terms.bit_length() <= _MOST_ACCUMULATORS
        if fits and tile.rows < rows + 64 and programs > chip.processors * 3 // 4:
            return tile
    return smallest


def launch(lefts: Tensor, rights: Tensor, out: Tensor, tile: Tile) -> Launch:
    (count, rows, columns), depth = out.shape, lefts.shape[2]
    strides = lefts.stride(), rights.stride(), out.stride()
    settings = {"ROWS": tile.rows, "COLUMNS": tile.columns, "DEPTH": tile.depth}
    settings |= {"TERMS": len(lefts) // count}
    settings |= {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": True}
    programs = count * -(-rows // tile.rows) * -(-columns // tile.columns)
    arguments = lefts, rights, out, *strides, rows, columns, depth
    return Launch(device_matmul.matmul, programs, arguments, settings)
