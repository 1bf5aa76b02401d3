"""Multiplies a batch of matrices so that each product's bits do not depend on the others."""

import torch
from torch import Tensor

from .flat import fresh

_ALIGNMENT = 64


def multiply(lefts: Tensor, rights: Tensor, out: Tensor) -> None:
    """Writes `lefts[i] @ rights[i]` to `out[i]`. The tensors may have any strides.

    A library picks its kernel by the shapes, strides and addresses, so each product gets a call of
    its own, on operands whose layout depends on their shapes alone.
    """
    with torch.autocast(out.device.type, enabled=False):
        shared = _plain(lefts[0]) if lefts.stride(0) == 0 else None
        for left, right, target in zip(lefts, rights, out, strict=True):
            # A linear layer's weight is the transpose of its right operand.
            target.copy_((_plain(left) if shared is None else shared) @ _plain(right.mT).mT)


def _plain(matrix: Tensor) -> Tensor:
    if matrix.stride() == (matrix.shape[1], 1) and matrix.data_ptr() % _ALIGNMENT == 0:
        return matrix
    return fresh(matrix)
