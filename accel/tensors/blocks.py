"""Multiplies a batch of matrices so that each product's bits do not depend on the others."""

import torch
from torch import Tensor

from . import dtypes
from .flat import fresh
from .float_mode import DefaultFloatMode

#: The most products that `multiply` adds into one result.
MOST_TERMS = 8
_ALIGNMENT = 64


def multiply(lefts: Tensor, rights: Tensor, out: Tensor) -> None:
    """Writes the products `lefts[i] @ rights[i]` to `out`. The tensors may have any strides.

    `out` may have 2, 4 or 8 times fewer matrices. Each is then the canonical sum of that many
    consecutive products.

    A library picks its kernel by the shapes, strides and addresses, so each product gets a call of
    its own, on operands whose layout depends on their shapes alone.
    """
    shared = _plain(lefts[0]) if lefts.stride(0) == 0 else None
    wide, terms = dtypes.accumulator(lefts.dtype), len(lefts) // len(out)

    def total(first: int, count: int) -> Tensor:
        if count == 1:
            # A linear layer's weight is the transpose of its right operand.
            left = _plain(lefts[first]) if shared is None else shared
            return left @ _plain(rights[first].mT).mT
        half = count // 2
        left, right = total(first, half).to(wide), total(first + half, half).to(wide)
        with DefaultFloatMode():
            return left.add_(right)

    with torch.autocast(out.device.type, enabled=False):
        for place, target in enumerate(out):
            target.copy_(total(place * terms, terms))


def _plain(matrix: Tensor) -> Tensor:
    if matrix.stride() == (matrix.shape[1], 1) and matrix.data_ptr() % _ALIGNMENT == 0:
        return matrix
    return fresh(matrix)
