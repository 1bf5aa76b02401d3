"""Chooses how the kernel in device_matmul.py divides its work. No choice changes the bits."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..common.chips import Chip


class Tile(NamedTuple):
    #: At least 64. With fewer, Triton would use another instruction, which may round differently.
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    #: The time of one multiplication, relative to that in the largest tile. Measured on an H200.
    cost: float = 1.0


class Plan(NamedTuple):
    tile: Tile
    #: Whether to compute the transposed result, which lets a tile cover fewer than 64 rows.
    is_transposed: bool
    #: The number of programs among which a tile's terms are split. Another kernel adds their sums.
    splits: int
    #: How many terms one loop computes.
    run: int


_TILES = (
    Tile(128, 256, 64, 8, 4),
    Tile(128, 128, 64, 8, 6, 1.07),
    Tile(64, 256, 64, 8, 5, 1.1),
    Tile(64, 128, 128, 8, 4, 1.45),
    Tile(64, 64, 128, 4, 5, 1.9),
)
_TRANSPOSED_TILES = Tile(64, 16, 256, 4, 4, 8.0), Tile(64, 32, 256, 4, 4, 4.0)
_TILES_IN_LESS_MEMORY = Tile(128, 128, 32, 8, 2), Tile(64, 64, 64, 4, 2, 1.5)
_FLOAT32_TILES = (Tile(64, 64, 16, 8, 2, 20.0),)
# A loop holds one tile for each level of its sum. With more values than this, which is half of the
# registers, it would move them around in every turn.
_MOST_IN_A_LOOP = 32 << 10
# In microseconds: one SM's multiplication, a second kernel, and each value that passes to it.
_MULTIPLICATION, _SECOND_KERNEL, _PARTIAL_VALUE = 3.1e-7, 1.5, 2e-6


def plan_for(shape: torch.Size, depth: int, terms: int, dtype: torch.dtype, chip: Chip) -> Plan:
    """Returns the fastest plan for results of `shape`, each a sum of `terms` products."""
    return min(_estimates(shape, depth, terms, dtype, chip))[1]


def _estimates(
    shape: torch.Size, depth: int, terms: int, dtype: torch.dtype, chip: Chip
) -> Iterator[tuple[float, Plan]]:
    count, rows, columns = shape
    tiles, is_transposed = _tiles_for(rows, dtype, chip)
    down, across = (columns, rows) if is_transposed else (rows, columns)
    # Without `device_matmul._add_now`'s PTX, each loop's sum would stay in registers to the end.
    has_several_loops = chip.supports_pdl and chip.is_large
    for tile in tiles:
        programs = count * -(-down // tile.rows) * -(-across // tile.columns)
        for splits in (1 << level for level in range(terms.bit_length())):
            if splits > 1 and (count > 1 or programs * splits > chip.processors):
                break
            own, area = terms // splits, tile.rows * tile.columns
            run = own if area * own.bit_length() <= _MOST_IN_A_LOOP else min(own, 2)
            if area * run.bit_length() > _MOST_IN_A_LOOP or (run < own and not has_several_loops):
                continue
            waves = -(-programs * splits // chip.processors)
            time = waves * area * depth * own * tile.cost * _MULTIPLICATION
            if splits > 1:
                time += _SECOND_KERNEL + splits * rows * columns * _PARTIAL_VALUE
            # Each loop fills its pipeline anew, so several loops do better with a shorter one.
            fitted = tile._replace(stages=tile.stages - (run < own))
            yield time, Plan(fitted, is_transposed, splits, run)


def _tiles_for(rows: int, dtype: torch.dtype, chip: Chip) -> tuple[tuple[Tile, ...], bool]:
    if dtype is torch.float32:
        return _FLOAT32_TILES, False
    if not chip.is_large:
        return _TILES_IN_LESS_MEMORY, False
    narrow = tuple(tile for tile in _TRANSPOSED_TILES if rows <= tile.columns)
    return (narrow[:1], True) if narrow else (_TILES, False)
