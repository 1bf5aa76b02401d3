"""An independent NumPy implementation of the lossy codecs, and the bound on their error.

A lossy codec quantises values to 8, 6 or 4 bits before an all-reduce sends them. This module
follows the format in docs/quick-reduce.md, and shares no code with accel.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

#: BLOCK consecutive values share one offset and one step size. Stripes of STRIPE values are
#: assigned to the ranks round-robin. The rank that sums a stripe is called its owner.
BLOCK, STRIPE = 64, 256
BITS = {"int8": 8, "int6": 6, "int4": 4}


def _to_significant_bits(values: NDArray[Any], bits: int, direction: np.ufunc) -> Any:
    """Rounds `values` to `bits` significant bits with `direction`, such as `np.floor`.

    The arithmetic is exact, in float64. Using 8 bits rounds to bfloat16, including its subnormals.
    """
    exponent = np.maximum(np.frexp(values)[1], -125) - bits
    return np.ldexp(direction(np.ldexp(values.astype(np.float64), -exponent)), exponent)


def _round_trip(values: NDArray[Any], bits: int) -> NDArray[Any]:
    """Quantises `values` to `bits` bits, block by block, and returns the decoded values."""
    blocks = values.reshape(-1, BLOCK)
    low = _to_significant_bits(blocks.min(1, keepdims=True), 8, np.floor).astype(np.float32)
    spread = blocks.max(1, keepdims=True) - low
    step = np.maximum(spread * np.float32(1 / (2**bits - 1)), np.float32(2.0**-126))
    step = _to_significant_bits(step, 8, np.ceil)
    levels = np.rint((blocks - low) * _to_significant_bits(1 / step, 13, np.rint))
    decoded = (levels * step).astype(np.float32) + low
    return np.where(spread < 2.0**127, decoded, np.float32("nan")).reshape(-1)


def reduce(tensors: Sequence[Tensor], op: str, codec: str) -> Tensor:
    """Returns the exact result that an all-reduce of `tensors` with a lossy `codec` must give.

    Each stripe's owner starts from its own unquantised values, and adds the other ranks' quantised
    values in ring order. The result is then quantised once more.
    """
    size, count, bits = len(tensors), tensors[0].numel(), BITS[codec]
    rows = [
        np.pad(t.cpu().float().reshape(-1).numpy(), (0, -count % BLOCK), "edge") for t in tensors
    ]
    at = np.arange(len(rows[0]))
    owner = at // STRIPE % size
    with np.errstate(all="ignore"):
        sent = np.stack([_round_trip(row, bits) for row in rows])
        total = np.stack(rows)[owner, at]
        for turn in range(1, size):
            total = total + sent[(owner + turn) % size, at]
        result = _round_trip(total / np.float32(size if op == "mean" else 1), bits)
    return torch.from_numpy(result[:count]).to(tensors[0].dtype).view(tensors[0].shape)


def bound(tensors: Sequence[Tensor], codec: str) -> Any:
    """Returns the largest error that `codec` may cause in each element of the SUM of `tensors`.

    Their size must be a multiple of `BLOCK`. The result is on their device.
    """

    def half_step(values: Tensor, slack: Any = 0) -> Any:
        low, high = values.view(-1, BLOCK).aminmax(dim=1, keepdim=True)
        reach = high - low + 2 * slack + (low.abs() + slack) / 128
        return 0.54 * reach / (2 ** BITS[codec] - 1)

    total: Any = sum(tensor.float() for tensor in tensors)
    sent = sum(half_step(tensor.float()) for tensor in tensors)
    both = (sent + half_step(total, sent)).expand(-1, BLOCK).reshape(total.shape)
    return both + (total.abs() + both) * torch.finfo(tensors[0].dtype).eps


def gaussians(
    seed: int, size: int, numel: int, dtype: torch.dtype, scale: Tensor | float = 1.0
) -> list[Tensor]:
    """Returns reproducible normally distributed CPU tensors, one for each of `size` ranks."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(size, numel, generator=generator, device="cpu") * scale
    return list(values.to(dtype))
