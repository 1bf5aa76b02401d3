"""The lossy codecs in plain torch. The GPU kernels give the same values.

A block of 64 values travels as a level for each, and two bfloat16 numbers: the lowest level's value
and the step between levels. Both are rounded outwards, so that the levels cover the block.
"""

import torch

from ..base import settings
from ..ops import ReduceOp
from . import numerics
from .float_mode import DefaultFloatMode

LOSSLESS = "fp"
#: For each lossy codec, the bits of a level.
BITS = {"int8": 8, "int6": 6, "int4": 4}
NAMES = settings.CODECS
DTYPES = (torch.float16, torch.bfloat16, torch.float32)

BLOCK = 64
#: Ranks take turns to own this many values. The owner's own part is not quantized before the sum.
SPAN = 256

_UPPER_HALF = -0x10000
_NAN = 0x7FC0


def encode(values: torch.Tensor, bits: int, has_float64: bool = True) -> torch.Tensor:
    """Whole blocks of float32 values, as a row of bytes for each block."""
    blocks = values.reshape(-1, BLOCK)
    low, high = blocks.amin(1, keepdim=True), blocks.amax(1, keepdim=True)
    low_bits = (_bits(low) + (low < 0).int() * 0xFFFF) & _UPPER_HALF
    low = _float(low_bits)
    spread = high - low
    step = (spread * (1 / (2**bits - 1))).clamp(min=2.0**-126)
    step_bits = (_bits(step) + 0xFFFF) & _UPPER_HALF
    # Rounded to 13 bits, so that a GPU's quick division gives the same.
    scale = _float((_bits(1 / _float(step_bits)) + 0x400) & -0x800)
    # A block with a NaN, an infinity or too wide a range decodes as all NaN.
    is_sound = spread < 2.0**127
    header = low_bits | torch.where(is_sound, step_bits >> 16, _NAN)

    wide = torch.float64 if has_float64 else torch.float32  # in which the product is exact
    levels = (
        (blocks - low).to(wide).mul_(scale).round_().nan_to_num_(0, 0, 0).clamp_(0, 2**bits - 1)
    )
    return torch.cat([_pack(levels.int(), bits), header.view(torch.uint8)], 1)


def decode(packed: torch.Tensor, bits: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Flat values. Every rank gets the same bits, whatever its floating-point mode."""
    packed = packed.view(-1, BLOCK * bits // 8 + 4)
    out = packed.new_empty((len(packed), BLOCK), dtype=dtype)
    rows = numerics.block_for(out) // BLOCK or 1
    for part, values in zip(packed.split(rows), out.split(rows), strict=True):
        header = part[:, -4:].reshape(-1).clone().view(torch.int32)[:, None]
        with DefaultFloatMode():
            total = _unpack(part[:, :-4], bits) * _float(header << 16) + _float(
                header & _UPPER_HALF
            )
        numerics.finish_into(ReduceOp.SUM, total, 1, values)
    return out.view(-1)


def _pack(levels: torch.Tensor, bits: int) -> torch.Tensor:
    """A block's four quarters side by side, in 4, 3 or 2 bytes."""
    first, *others = levels.view(len(levels), 4, -1).unbind(1)
    words = first.clone()
    for place, quarter in enumerate(others, 1):
        words |= quarter << place * bits
    return words.view(torch.uint8).view(len(levels), -1, 4)[:, :, : bits // 2].flatten(1)


def _unpack(data: torch.Tensor, bits: int) -> torch.Tensor:
    words = data.new_zeros((len(data), BLOCK // 4, 4))
    words[:, :, : bits // 2] = data.reshape(len(data), -1, bits // 2)
    words = words.view(torch.int32).squeeze(2)
    return torch.cat([words >> place * bits & 2**bits - 1 for place in range(4)], 1).float()


def _bits(values: torch.Tensor) -> torch.Tensor:
    return values.view(torch.int32)


def _float(bits: torch.Tensor) -> torch.Tensor:
    return bits.view(torch.float32)
