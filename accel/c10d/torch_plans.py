"""Translates torch.distributed's collective calls into plans that accel can run.

Each public function checks one call's arguments and returns a `Plan`. The plan's job writes into
the caller's output tensors, and returns them as a list, which becomes the result of the `Work`.

As with gloo, these calls are invisible to autograd: they do not even change a version counter.
"""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..base import c10d_internals, torch_internals
from ..collectives import coalescing, plans
from ..comm import dispatch, timeouts
from ..comm.communicator import Communicator
from ..comm.dispatch import Reduction
from ..comm.local_errors import NotifyPeersOnError
from ..comm.work import Plan
from ..ops import Collective, ReduceOp
from ..tensors import arguments, dtypes, flat
from ..tensors.arguments import check_whole_number
from . import sparse

T = TypeVar("T")


class _Op:
    """A torch reduce op, converted to a deterministic accel `Reduction` on one communicator.

    PREMUL_SUM becomes a local multiplication followed by a SUM.
    """

    def __init__(self, comm: Communicator, op: Any, collective: Collective, root: int = 0) -> None:
        is_premul = op == dist.ReduceOp.PREMUL_SUM
        self._factor = c10d_internals.premul_factor(op) if is_premul else None
        ours = ReduceOp.SUM if is_premul else arguments.parse_op(op)
        self.reduction = Reduction(comm, ours, True, collective=collective, root=root)

    def operand(self, tensor: Tensor) -> Tensor:
        """Checks that `tensor` can be reduced with this op, and returns an alias of it."""
        tensor = _alias(tensor)
        arguments.check_reducible(tensor, self.reduction.op)
        if arguments.is_integer_mean(tensor.dtype, self.reduction.op):
            raise TypeError(f"the AVG of {tensor.dtype} is not a whole number: use SUM, and divide")
        return tensor

    def scaled(self, tensor: Tensor) -> Tensor:
        """Returns `tensor` times the factor of PREMUL_SUM, or `tensor` itself for any other op."""
        return tensor if self._factor is None else (tensor * self._factor).to(tensor.dtype)

    def into(self, source: Tensor, out: Tensor) -> None:
        self.reduction.into(self.scaled(source), out)


def all_reduce(comm: Communicator, tensors: list[Tensor], op: Any) -> Plan:
    how = _Op(comm, op, Collective.ALL_REDUCE)
    if _only(tensors).is_sparse and op.op in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
        # The argument checks take dense tensors, so run them on an empty slice of the values.
        how.operand(tensors[0].coalesce().values()[:0])
        return _plan(tensors, tensors, lambda: sparse.all_reduce_(how.reduction, tensors[0]))
    target = _writable(how.operand(tensors[0]))
    return _plan(tensors, [target], lambda: how.into(target, target))


def all_reduce_coalesced(comm: Communicator, tensors: list[Tensor], op: Any) -> Plan:
    how = _Op(comm, op, Collective.ALL_REDUCE)
    targets = [_writable(how.operand(tensor)) for tensor in tensors]

    def job() -> None:
        sources = [how.scaled(target) for target in targets]
        coalescing.all_reduce(how.reduction, "a list", sources, targets)

    return _plan(tensors, targets, job)


def reduce(comm: Communicator, tensors: list[Tensor], op: Any, root: int) -> Plan:
    check_whole_number("the destination", root, 0, comm.size - 1)
    how = _Op(comm, op, Collective.REDUCE, root)
    source = how.operand(_only(tensors))
    out = _writable(source) if comm.rank == root else source.new_empty(source.shape)
    return _plan(tensors, [source, out], lambda: how.into(source, out))


def reduce_scatter(comm: Communicator, outs: list[Tensor], sources: list[Tensor], op: Any) -> Plan:
    how = _Op(comm, op, Collective.REDUCE_SCATTER)
    wholes = [how.operand(source) for source in sources]
    parts = [_writable(how.operand(out)) for out in outs]
    _check_parts(comm, parts, wholes)

    def job() -> None:
        for part, whole in zip(parts, wholes, strict=True):
            how.into(whole.clone() if _overlaps_badly(comm, part, whole) else whole, part)

    return _plan(outs, [*wholes, *parts], job)


def reduce_scatter_list(
    comm: Communicator, outs: list[Tensor], sources: list[list[Tensor]], op: Any
) -> Plan:
    how = _Op(comm, op, Collective.REDUCE_SCATTER)
    out = _writable(how.operand(_only(outs)))
    parts = [how.operand(part) for part in _only(sources)]
    _check_list(comm, parts, out)

    def job() -> None:
        if all(part.numel() == out.numel() for part in parts):
            with NotifyPeersOnError(comm, out):
                whole = torch.cat([flat.to_read(part, torch.uint8) for part in parts])
            return how.into(whole.view(out.dtype), out)
        with NotifyPeersOnError(comm, out):
            # The parts differ in size, so all-reduce all of them and keep this rank's.
            results = [part.new_empty(part.shape) for part in parts]
        everywhere = how.reduction._replace(collective=Collective.ALL_REDUCE)
        coalescing.all_reduce(everywhere, "a list", list(map(how.scaled, parts)), results)
        flat.write_back(results[comm.rank].view(-1), out)

    return _plan(outs, [*parts, out], job)


def all_gather(comm: Communicator, outs: list[Tensor], sources: list[Tensor]) -> Plan:
    wholes = [_writable(_movable(out)) for out in outs]
    parts = [_movable(source) for source in sources]
    _check_parts(comm, parts, wholes)

    def job() -> None:
        for part, whole in zip(parts, wholes, strict=True):
            source = part.clone() if _overlaps_badly(comm, part, whole) else part
            dispatch.all_gather(comm, source, whole)

    return _plan(outs, [*wholes, *parts], job)


def all_gather_list(comm: Communicator, sources: list[Tensor], outs: list[list[Tensor]]) -> Plan:
    source = _movable(_only(sources))
    parts = [_writable(_movable(part)) for part in _only(outs)]
    _check_list(comm, parts, source)
    if any(part.numel() != source.numel() for part in parts):
        return _plan(outs[0], [source, *parts], lambda: _gather_unevenly(comm, source, parts))
    whole = source.new_empty(comm.size, source.numel())

    def job() -> None:
        dispatch.all_gather(comm, source, whole)
        for row, part in zip(whole, parts, strict=True):
            flat.write_back(row, part)

    return _plan(outs[0], [source, whole, *parts], job)


def _gather_unevenly(comm: Communicator, source: Tensor, parts: list[Tensor]) -> None:
    """All-gathers tensors whose sizes differ between ranks, by padding them to the largest size.

    An empty all-reduce comes first, to check that all ranks expect the same sizes.
    """
    sizes = [part.numel() for part in parts]
    coalescing.all_reduce(Reduction(comm, ReduceOp.SUM, True), f"all_gather of {sizes}", [], [])
    padded = source.new_empty(comm.size, max(sizes))
    padded[comm.rank, : source.numel()] = source.reshape(-1)
    dispatch.all_gather(comm, padded[comm.rank], padded)
    for row, part in zip(padded, parts, strict=True):
        flat.write_back(row[: part.numel()], part)


def broadcast(comm: Communicator, tensors: list[Tensor], root: int) -> Plan:
    check_whole_number("the source", root, 0, comm.size - 1)
    target = _movable(_only(tensors))
    if comm.rank != root:
        _writable(target)
    return _plan(tensors, [target], functools.partial(dispatch.broadcast, comm, target, root))


def barrier(comm: Communicator, _: object, timeout: timedelta | None) -> Plan:
    run_barrier = plans.barrier(comm, None).job

    def job() -> None:
        # torch's options use a negative timeout to mean that none was given.
        token = timeouts.call_timeout.set(timeout if timeout and timeout > timedelta(0) else None)
        try:
            run_barrier()
        finally:
            timeouts.call_timeout.reset(token)

    return _plan([], [], job)


def _plan(result: list[Tensor], tensors: Sequence[Tensor], job: Callable[[], object]) -> Plan:
    """Returns a plan that runs `job` and returns `result`. `job` reads or writes `tensors`."""
    result = list(result)
    return Plan(lambda: (job(), result)[1], tensors)


def _alias(tensor: Tensor) -> Tensor:
    """Returns a tensor that shares the memory of `tensor`, but has its own version counter.

    A wrapper, such as a DTensor, is returned unchanged, so that the argument checks reject it.
    """
    tensor = torch_internals.wait_and_unwrap(tensor)
    return tensor if torch_internals.is_wrapper(tensor) else tensor.data


def _movable(tensor: Tensor) -> Tensor:
    """Checks that `tensor` can be gathered or broadcast, and returns an alias of it.

    Such calls only copy bytes, so a dtype that accel does not know is viewed as integers.
    """
    tensor = _alias(tensor)
    if tensor.dtype not in dtypes.NAMES and not tensor.is_quantized:
        tensor = tensor.view(dtypes.SIGNED_OF_SIZE[tensor.itemsize])
    arguments.check_tensor(tensor, "send")
    return tensor


def _writable(tensor: Tensor) -> Tensor:
    arguments.check_writable(tensor)
    return tensor


def _only(items: Sequence[T]) -> T:
    if len(items) != 1:
        raise ValueError(f"the accel backend takes one tensor per rank, not {len(items)}")
    return items[0]


def _check_parts(comm: Communicator, parts: Sequence[Tensor], wholes: Sequence[Tensor]) -> None:
    """Checks that each tensor in `wholes` holds one tensor like its part for every rank."""
    for part, whole in zip(parts, wholes, strict=True):
        _check_alike(part, whole)
        if whole.numel() != comm.size * part.numel():
            raise ValueError(
                f"one tensor must have {comm.size} times the elements of the other, one part for"
                f" each rank, but their shapes are {tuple(whole.shape)} and {tuple(part.shape)}"
            )


def _check_list(comm: Communicator, parts: Sequence[Tensor], own: Tensor) -> None:
    """Checks that `parts` has one tensor per rank, and that this rank's is the size of `own`."""
    if len(parts) != comm.size:
        raise ValueError(f"need a tensor for each of {comm.size} ranks, but got {len(parts)}")
    for part in parts:
        _check_alike(part, own)
    if parts[comm.rank].numel() != own.numel():
        raise ValueError(
            f"the list's tensor for this rank has shape {tuple(parts[comm.rank].shape)}, which"
            f" does not match {tuple(own.shape)}"
        )


def _check_alike(one: Tensor, other: Tensor) -> None:
    if (one.dtype, one.device) != (other.dtype, other.device):
        raise TypeError(
            f"input and output must be alike, not {one.dtype} on {one.device} and {other.dtype} on"
            f" {other.device}"
        )


def _overlaps_badly(comm: Communicator, part: Tensor, whole: Tensor) -> bool:
    """Returns whether `part` overlaps `whole` without being exactly this rank's slice of it.

    Reducers support no other overlap, so the caller must then copy its input. Strides are ignored
    here, because a non-contiguous tensor is copied anyway.
    """
    offset = part.data_ptr() - whole.data_ptr()
    return -part.nbytes < offset < whole.nbytes and offset != comm.rank * part.nbytes
