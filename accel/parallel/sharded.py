"""Sums the micro-batches' gradients of a model that FSDP2 has sharded."""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..base import training_internals
from ..base.torch_internals import never_traced
from ..base.training_internals import Unit
from ..collectives import api, subtrees
from ..errors import AccelError
from ..tensors import dtypes, float_mode
from ..tensors.subtrees import Subtrees
from .agreement import Agreement

_broken: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


class Sharded:
    """Gives micro-batch j to rank j mod size, so that a shard's owner receives them in order.

    A rank holds a whole gradient only for the unit whose backward pass has just run.
    """

    def __init__(
        self, agreement: Agreement, model: nn.Module, units: Sequence[Unit], count: int
    ) -> None:
        comm, self._agreement, self._model = agreement.comm, agreement, model
        if model in _broken:
            raise AccelError(
                "a step failed within this model's pass, and before torch 2.13 FSDP2 cannot recover"
                " from that: build the model again"
            )
        if count % comm.size:
            raise ValueError(f"with FSDP2, {comm.size} ranks must divide the count, {count}")
        self._comm, self._units = comm, [unit for unit in units if unit.parameters]
        self.parameters = [parameter for unit in self._units for parameter in unit.parameters]
        for parameter in self.parameters:
            if parameter.device_mesh.ndim > 1 or not parameter.placements[0].is_shard(0):
                raise ValueError(
                    "micro_batches needs FSDP2's parameters sharded by rows on a mesh of one"
                    f" dimension, not as {parameter.placements}"
                )
        self.indices = range(comm.rank, count, comm.size)
        self._trees = {unit: Subtrees(count, float_mode.add_) for unit in self._units}
        self._used: set[int] = set()
        self._is_in_pass = self._is_in_backward = False
        #: The first micro-batch of the ranks' current turn, and the units that it has yet to add.
        self._first, self._pending = 0, dict.fromkeys(self._units)

    @property
    def used(self) -> list[bool]:
        return [id(parameter) in self._used for parameter in self.parameters]

    @functools.cached_property
    def device(self) -> torch.device:
        """Where the model computes. FSDP2 may keep its shards on the CPU."""
        return torch.empty(0, device=self.parameters[0].device_mesh.device_type).device

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Takes each unit's gradients before FSDP2 would reduce them."""
        with contextlib.ExitStack() as stack:
            for unit in self._units:
                stack.enter_context(unit.calling(functools.partial(self._after_backward, unit)))
                stack.callback(unit.take_gradients)  # a failed pass may leave some
            for root in training_internals.fsdp_roots(self._model):
                stack.enter_context(
                    root.register_forward_pre_hook(self._before_forward, prepend=True)
                )
            try:
                yield
            except Exception:
                self._recover()
                raise

    def backward(self, loss: Tensor, index: int) -> None:
        """Runs the backward pass of micro-batch `index`, which ends the ranks' turn."""
        self._agreement.on(f"the backward pass of turn {index // self._comm.size}")
        self._is_in_backward = True
        loss.backward()
        self._is_in_backward = self._is_in_pass = False
        for unit in list(self._pending):
            self._reduce(unit, unit.take_gradients())
        self._first, self._pending = self._first + self._comm.size, dict.fromkeys(self._units)

    def totals(self, used: Sequence[bool]) -> Iterator[tuple[nn.Parameter, Tensor]]:
        """Yields each parameter that any rank has `used`, with the flat sum of its shard."""
        wanted = {id(each) for each, is_used in zip(self.parameters, used, strict=True) if is_used}
        for unit in self._units:
            sums = self._trees.pop(unit).sums[0].split(self._lengths(unit))
            for parameter, padded in zip(unit.parameters, sums, strict=True):
                if id(parameter) in wanted:
                    yield parameter, padded[: parameter.to_local().numel()]

    @never_traced
    def _before_forward(self, *_: object) -> None:
        # A rank that has left would never join FSDP2's calls, so the others must find out now.
        if not self._is_in_backward:
            self._agreement.on("a forward pass")
        self._is_in_pass = True

    def _after_backward(self, unit: Unit) -> None:
        gradients = unit.take_gradients()
        has_any = any(gradient is not None for gradient in gradients)
        if has_any and not self._is_in_backward:
            raise AccelError("only step.backward may make gradients within micro_batches")
        # Another rank may have skipped the unit's weights. And FSDP2 also gets here before a module
        # that ran twice has its gradients.
        found = self._agreement.on(f"the gradients of unit {self._units.index(unit)}", any=has_any)
        if any(each["any"] for each in found):
            if unit not in self._pending:
                raise AccelError("an FSDP2 module got gradients twice for one micro-batch")
            self._reduce(unit, gradients)

    def _recover(self) -> None:
        """Resets FSDP2 after a pass that did not end. Its next gradients would be wrong."""
        if self._is_in_pass:
            for root in training_internals.fsdp_roots(self._model):
                if hasattr(root, "reset_iter_state"):
                    root.reset_iter_state()
                else:
                    _broken.add(self._model)

    @torch.no_grad()
    def _reduce(self, unit: Unit, gradients: list[Tensor | None]) -> None:
        del self._pending[unit]
        comm, tree, first = self._comm, self._trees[unit], self._first
        parts = self._by_owner(unit, gradients)
        if comm.size.bit_count() == 1:
            mine = api.reduce_scatter(parts.view(-1), group=comm.group, deterministic=True)
            return tree.add(range(first, first + comm.size), mine)
        for index, row in enumerate(subtrees.swap_parts(comm, parts), first):
            # A view would keep all the rows in memory.
            tree.add(range(index, index + 1), row.clone())

    def _by_owner(self, unit: Unit, gradients: list[Tensor | None]) -> Tensor:
        """Returns a matrix whose row r has rank r's shards of the gradients, padded with zeros."""
        size, lengths = self._comm.size, self._lengths(unit)
        wide = dtypes.accumulator(unit.parameters[0].dtype)
        parts = torch.empty(size, sum(lengths), dtype=wide, device=self.device)
        columns = parts.split(lengths, 1)
        for parameter, gradient, shards in zip(unit.parameters, gradients, columns, strict=True):
            values = parts.new_empty(0) if gradient is None else gradient.to_dense().reshape(-1)
            whole, rest = divmod(len(values), max(1, shards.shape[1]))
            shards[:whole] = values[: len(values) - rest].view(whole, shards.shape[1])
            if whole < size:
                shards[whole:] = 0
                shards[whole, :rest] = values[len(values) - rest :]
            if gradient is not None:
                self._used.add(id(parameter))
        return parts

    def _lengths(self, unit: Unit) -> list[int]:
        return [_shard_length(parameter, self._comm.size) for parameter in unit.parameters]


def _shard_length(parameter: Any, size: int) -> int:
    length: int = -(-parameter.shape[0] // size) * parameter.shape[1:].numel()
    return length
