"""Sums the micro-batches' gradients of a model that every rank holds whole."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from ..base import torch_internals, training_internals
from ..collectives import coalescing, subtrees
from ..comm.communicator import Communicator
from ..errors import AccelError
from ..tensors import dtypes, float_mode
from ..tensors.subtrees import Subtrees
from .spares import Spares

#: One entry for each parameter. None stands for zeros.
_Gradients: TypeAlias = list[Tensor | None]


class _Part(NamedTuple):
    """A subtree of all the micro-batches."""

    whole: range
    #: Each rank's share, and this rank's sums, counted from the part's start.
    runs: list[range]
    tree: Subtrees[_Gradients]


class Replicated:
    """Gives each rank whole subtrees of the sum, so that the ranks communicate only at the end."""

    def __init__(
        self, comm: Communicator, parameters: Sequence[nn.Parameter], count: int, spares: Spares
    ) -> None:
        self._comm, self.parameters, self.device = comm, parameters, parameters[0].device
        self._spares, join = spares, functools.partial(_join, spares)
        self._parts = [
            _Part(whole, subtrees.even_runs(len(whole), comm.size), Subtrees(len(whole), join))
            for whole in _cut(count, comm.size)
        ]
        self.indices = [part.whole[at] for part in self._parts for at in part.runs[comm.rank]]
        #: Whether any of this rank's micro-batches gave each parameter a gradient.
        self.used = [False] * len(parameters)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Sets the parameters' own gradients aside."""
        earlier = [parameter.grad for parameter in self.parameters]
        try:
            for parameter in self.parameters:
                parameter.grad = None
            yield
        finally:
            for parameter, gradient in zip(self.parameters, earlier, strict=True):
                parameter.grad = gradient

    def backward(self, loss: Tensor, index: int) -> None:
        """Runs the backward pass of micro-batch `index`, and takes the gradients that it leaves."""
        if any(parameter.grad is not None for parameter in self.parameters):
            raise AccelError("a parameter already has a gradient: only step.backward may make one")
        whole, _, tree = next(part for part in self._parts if index in part.whole)
        span = range(index - whole.start, index - whole.start + 1)
        gradients: _Gradients = [None] * len(self.parameters)
        lefts = tree.sibling_of(span) or gradients.copy()
        with contextlib.ExitStack() as stack:
            # Adding each gradient as soon as it exists saves a copy of them all. They are taken
            # early even with nothing to add them to, so that no hook can tell the number of ranks.
            if is_early := training_internals.can_take_gradients_early(loss, self.parameters):
                for place, parameter in enumerate(self.parameters):
                    if parameter.requires_grad:
                        given = self._spares, lefts[place], gradients, place
                        hook = functools.partial(_take_early, *given)
                        stack.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            else:
                for place in range(len(self.parameters)):
                    self._spares.free_one(place)
            loss.backward()
        for place, parameter in enumerate(self.parameters):
            if is_early and parameter.grad is not None:  # another hook has set it
                self._spares.free_one(place)
            gradient = gradients[place] if parameter.grad is None else parameter.grad
            parameter.grad = None
            if gradient is not None and gradient is not lefts[place]:
                # Two parameters may have the same memory, and a CUDA graph overwrites its own.
                is_shared = torch_internals.shares_storage(gradient := gradient.to_dense())
                gradients[place] = _flat_and_wide(gradient, parameter, is_shared)
                self.used[place] = True
        tree.add(span, gradients)

    def totals(self, used: Sequence[bool]) -> Iterator[tuple[nn.Parameter, Tensor]]:
        """Yields each parameter that any rank has `used`, with the flat sum of its gradients."""
        # The first subtree's memory becomes the result.
        for gradients in [each for part in self._parts for each in part.tree.sums][1:]:
            for place, gradient in enumerate(gradients):
                self._spares.hold(place, gradient)
        places = [place for place, is_used in enumerate(used) if is_used]
        zeros = [_zeros_for(self.parameters[place]) for place in places]
        for pack in coalescing.packs(zeros, None):
            sizes, first = [zeros[at].numel() for at in pack], zeros[pack[0]]
            wanted, like = [(places[at], zeros[at]) for at in pack], first.new_empty(())
            *lefts, total = (
                subtrees.total(
                    self._comm,
                    part.runs,
                    [_take(each, wanted) for each in part.tree.sums],
                    like.expand(sum(sizes)),
                )
                for part in self._parts
            )
            for left in reversed(lefts):
                total = float_mode.add_(left, total)
            yield from zip(
                (self.parameters[places[at]] for at in pack), total.split(sizes), strict=True
            )


def _cut(count: int, size: int) -> list[range]:
    """Cuts the micro-batches into parts that each take one all-reduce, if that can be done.

    For example, 8 ranks take 24 as 16 and 8. Runs of three would need a much slower exchange.
    """
    if size == 1 or size.bit_count() > 1 or count % size:
        return [range(count)]
    lengths = [1 << bit for bit in reversed(range(count.bit_length())) if count >> bit & 1]
    return [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(lengths)])]


def gradient_dtype(parameter: Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def _wide_dtype(parameter: Tensor) -> torch.dtype:
    return dtypes.accumulator(gradient_dtype(parameter).to_real())


def _flat_and_wide(gradient: Tensor, parameter: Tensor, copy: bool) -> Tensor:
    """Returns a gradient as flat, real values in their accumulator dtype."""
    values = gradient.to_dense()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    return values.to(_wide_dtype(parameter), copy=copy).contiguous().view(-1)


@torch_internals.never_traced
def _take_early(
    spares: Spares, left: Tensor | None, gradients: _Gradients, place: int, parameter: Tensor
) -> None:
    """Moves the new `.grad` of `parameter` to `gradients[place]`.

    If it has a sibling `left` in the tree, it is added to that, and the entry is `left` itself.
    """
    gradient, parameter.grad = parameter.grad, None
    if gradient is None:
        return
    if gradients[place] is not None:
        raise AccelError(
            "a hook ran a backward pass, which gave a parameter a second gradient: run that pass"
            " from a torch.autograd.Function"
        )
    if left is None:
        spares.free_one(place)
    else:
        gradient = float_mode.add_(left, _flat_and_wide(gradient, parameter, False))
    gradients[place] = gradient


def _zeros_for(parameter: nn.Parameter) -> Tensor:
    """Returns zeros like the result of `_flat_and_wide`, which take no memory."""
    zero = parameter.new_zeros((), dtype=_wide_dtype(parameter))
    return zero.expand(parameter.numel() * (1 + parameter.is_complex()))


def _join(spares: Spares, lefts: _Gradients, rights: _Gradients) -> _Gradients:
    for place, (left, right) in enumerate(zip(lefts, rights, strict=True)):
        if left is right:  # both are None, or `_take_early` has joined them
            continue
        if left is not None and right is not None:
            float_mode.add_(left, right)
            spares.hold(place, right)
        elif (only := right if left is None else left) is not None:
            # Another split of the micro-batches adds real zeros here, which turn -0 into +0.
            lefts[place] = float_mode.add_(only, only.new_zeros(()))
    return lefts


def _take(gradients: _Gradients, wanted: Sequence[tuple[int, Tensor]]) -> Tensor:
    """Removes the gradients at the `wanted` places, each given with its zeros, and joins them."""
    parts = []
    for place, zeros in wanted:
        found, gradients[place] = gradients[place], None
        parts.append(zeros.clone() if found is None else found)
    return torch.cat(parts) if len(parts) > 1 else parts[0]
