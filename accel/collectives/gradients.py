"""Attaches a collective's backward to its result tensors, before the collective fills them.

This happens on the caller's thread, even for an asynchronous call. Autograd orders a backward pass
by when and on which thread its nodes were created, and that order must be the same on every rank.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

#: A collective's backward: maps the gradients of the results to the gradients of the inputs.
Adjoint: TypeAlias = Callable[..., Sequence[torch.Tensor]]


def attach(
    tensors: Sequence[torch.Tensor], outs: Sequence[torch.Tensor], adjoint: Adjoint
) -> list[torch.Tensor]:
    """Returns `outs`, recorded in autograd as the results of a collective on `tensors`.

    `outs[i]` is the result for `tensors[i]`. `adjoint` receives a gradient only for each tensor
    that requires one. All the results share one autograd node, so the ranks make the same call in
    the backward pass, whichever results their losses use.
    """
    results = list(outs)
    tracked = [index for index, tensor in enumerate(tensors) if tensor.requires_grad]
    if tracked and torch.is_grad_enabled():
        inputs, outputs = [tensors[i] for i in tracked], [outs[i] for i in tracked]
        attached = _Linear.apply(adjoint, outputs, *inputs)  # type: ignore[no-untyped-call]
        for index, out in zip(tracked, attached, strict=True):
            results[index] = out
    return results


class _Linear(torch.autograd.Function):
    """The autograd node of a collective. The operation is linear, so no tensor is saved."""

    @staticmethod
    def forward(ctx: Any, adjoint: Adjoint, outs: list[torch.Tensor], *inputs: torch.Tensor) -> Any:
        ctx.adjoint = adjoint
        return tuple(outs)  # `outs` is a list so that autograd does not treat them as inputs

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *ctx.adjoint(*(gradient.to_dense() for gradient in gradients))
