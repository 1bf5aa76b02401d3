"""Multiplies a batch of matrices so that each product's bits do not depend on the others."""

import torch
from torch import Tensor

from . import dtypes, float_mode
from .flat import fresh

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
    if lefts.stride(0) == 0:
        lefts = _plain(lefts[0]).expand_as(lefts)
    terms = len(lefts) // len(out)
    with torch.autocast(out.device.type, enabled=False):
        for target, *operands in zip(out, lefts.split(terms), rights.split(terms), strict=True):
            target.copy_(_sum_of_products(*operands))


def _sum_of_products(lefts: Tensor, rights: Tensor) -> Tensor:
    if len(lefts) == 1:
        # A linear layer's weight is the transpose of its right operand.
        return _plain(lefts[0]) @ _plain(rights[0].mT).mT
    first, second = (
        _sum_of_products(*halves).to(dtypes.accumulator(lefts.dtype))
        for halves in zip(lefts.chunk(2), rights.chunk(2), strict=True)
    )
    return float_mode.add_(first, second)


def _plain(matrix: Tensor) -> Tensor:
    if matrix.stride() == (matrix.shape[1], 1) and matrix.data_ptr() % _ALIGNMENT == 0:
        return matrix
    return fresh(matrix)
