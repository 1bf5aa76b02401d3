"""Attaches a collective's backward to results that are yet to be filled.

That happens on the caller's thread even for an asynchronous call. Autograd orders a backward pass
by when and where its nodes were made, and that order must be the same on every rank.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

Adjoint: TypeAlias = Callable[..., Sequence[torch.Tensor]]


def attach(
    tensors: Sequence[torch.Tensor], outs: Sequence[torch.Tensor], adjoint: Adjoint
) -> list[torch.Tensor]:
    """`outs`, each as a function of its tensor. `adjoint` takes the gradients of those tracked.

    They share one node, so that ranks make the same call whichever results their losses use.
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
    @staticmethod
    def forward(ctx: Any, adjoint: Adjoint, outs: list[torch.Tensor], *inputs: torch.Tensor) -> Any:
        ctx.adjoint = adjoint
        return tuple(outs)  # given in a list, or autograd would take them for inputs

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *ctx.adjoint(*(gradient.to_dense() for gradient in gradients))
