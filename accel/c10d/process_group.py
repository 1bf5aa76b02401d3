"""Implements the torch.distributed backend named "accel".

The backend runs reductions, all-gather, broadcast and barrier with accel. It contains a gloo
backend, which runs every other call. docs/training.md lists which call runs where.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, Work

from ..base import c10d_internals, torch_internals
from ..base.torch_internals import never_traced
from ..collectives.plans import perform
from ..comm import communicator, work
from ..errors import PlatformError
from ..ops import Collective, ReduceOp
from ..platforms import registry
from ..tensors import arguments, flat
from ..tensors.arguments import PLAIN_TYPES
from . import torch_plans

NAME = "accel"

#: Maps torch's reduce ops to accel's.
_OPS = {theirs: ours for ours, theirs in arguments.TORCH_OPS.items()}
#: The reduce ops that accel runs. Reductions with any other op, such as PRODUCT, go to gloo.
_SUPPORTED_OPS = {*_OPS, dist.ReduceOp.PREMUL_SUM}


def register() -> str:
    """Registers the backend with torch unless it is registered already, and returns its name."""
    if NAME not in dist.Backend.backend_list:
        devices = dist.Backend.backend_capability[registry.get_platform("cpu").dist_backend]
        dist.Backend.register_backend(NAME, AccelGroup, devices=list(devices))
    return NAME


def _forward_to_gloo(name: str) -> Callable[..., Work]:
    """Returns an `AccelGroup` method that forwards its call to gloo's method `name`."""

    def method(self: "AccelGroup", *given: Any, **options: Any) -> Work:
        given, options = _unwrapped(given), {key: _unwrapped(v) for key, v in options.items()}
        started: Work = getattr(self._gloo, name)(*given, **options)
        c10d_internals.register_in_flight(filter(torch.is_tensor, given[:1]), started)
        return started

    return never_traced(method)


class AccelGroup(ProcessGroup):
    """A process group of the "accel" backend.

    torch accepts a backend written in Python only in the form of a whole ProcessGroup. This group
    registers gloo as its inner backend, so the methods that it does not override run in gloo.

    An overriding method may first try the fast path, if the call is synchronous. Otherwise it
    passes a function from `torch_plans` to `_perform`.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        cpu, self._rank, self._size = registry.get_platform("cpu"), rank, size
        self._store, self._gloo = store, cpu.create_backend(store, rank, size, timeout)
        c10d_internals.attach_backend(self, self._gloo, cpu.dist_backend, cpu.device_type)
        # Wait until all ranks have connected. Otherwise a rank that destroyed the group right away
        # would cause an error on a peer that is still connecting.
        self._gloo.barrier(dist.BarrierOptions()).wait()

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> dist.Store:
        return self._store

    def abort(self) -> None:
        communicator.communicator_for(self).abort()

    def split_group(self, *arguments: Any, **options: Any) -> ProcessGroup:
        raise PlatformError(f"a group of the backend {NAME} cannot be split: use new_group")

    # These two are overridden because, in older versions of torch, torch.compile cannot call the
    # inherited C++ methods.

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    # Reductions. Like torch's own methods, most also accept a single tensor in place of a list, and
    # a reduce op in place of the options object.

    @never_traced
    def allreduce(
        self, tensors: Any, opts: Any = None, timeout: Any = None, op: Any = None
    ) -> Work:
        tensors = _listed(tensors)
        if type(opts) is not dist.AllreduceOptions:
            opts = _options(dist.AllreduceOptions, reduceOp=op if opts is None else opts)
        kind, comm = opts.reduceOp.op, communicator.communicators.get(id(self))
        if (
            comm is not None
            and kind in _OPS
            and not getattr(opts, "asyncOp", True)
            and len(tensors) == 1
            and type(tensors[0]) in PLAIN_TYPES
            and comm.fast_path(tensors[0].data, _OPS[kind], True, True) is not None
        ):
            return work.Finished(tensors)
        if kind not in _SUPPORTED_OPS:
            return self._gloo.allreduce(tensors, opts)
        return self._perform(torch_plans.all_reduce, opts, tensors, opts.reduceOp)

    @never_traced
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        opts = opts or dist.AllreduceCoalescedOptions()
        if opts.reduceOp.op not in _SUPPORTED_OPS:
            return self._gloo.allreduce_coalesced(tensors, opts)
        return self._perform(torch_plans.all_reduce_coalesced, opts, tensors, opts.reduceOp)

    @never_traced
    def reduce(
        self, tensors: Any, opts: Any = None, op: Any = None, timeout: Any = None, root: int = 0
    ) -> Work:
        tensors = _listed(tensors)
        if not isinstance(opts, dist.ReduceOptions):
            opts = _options(dist.ReduceOptions, rootRank=opts or root, reduceOp=op)
        if opts.reduceOp.op not in _SUPPORTED_OPS:
            return self._gloo.reduce(tensors, opts)
        return self._perform(torch_plans.reduce, opts, tensors, opts.reduceOp, opts.rootRank)

    @never_traced
    def reduce_scatter(
        self, outs: Any, parts: Any, opts: Any = None, timeout: Any = None, op: Any = None
    ) -> Work:
        if isinstance(outs, Tensor):
            outs, parts = [outs], [parts]
        if not isinstance(opts, dist.ReduceScatterOptions):
            opts = _options(dist.ReduceScatterOptions, reduceOp=op if opts is None else opts)
        if opts.reduceOp.op not in _SUPPORTED_OPS:
            return self._gloo.reduce_scatter(outs, parts, opts)
        return self._perform(torch_plans.reduce_scatter_list, opts, outs, parts, opts.reduceOp)

    @never_traced
    def reduce_scatter_single(self, out: Tensor, source: Tensor, opts: Any = None) -> Work:
        op = opts and _OPS.get(opts.reduceOp.op)
        if op and self._try_fast_path(opts, Collective.REDUCE_SCATTER, op, 0, source, out):
            return work.Finished([out])
        return self.reduce_scatter_single_coalesced([out], [source], opts)

    @never_traced
    def reduce_scatter_single_coalesced(
        self, outs: list[Tensor], sources: list[Tensor], opts: Any = None
    ) -> Work:
        opts = opts or dist.ReduceScatterOptions()
        if opts.reduceOp.op not in _SUPPORTED_OPS:
            for out, source in zip(outs, sources, strict=True):
                c10d_internals.reduce_scatter(self._gloo, out, source, opts.reduceOp)
            return work.Finished(outs)
        return self._perform(torch_plans.reduce_scatter, opts, outs, sources, opts.reduceOp)

    # Collectives that do not reduce.

    @never_traced
    def allgather(self, outs: Any, tensors: Any, opts: Any = None, timeout: Any = None) -> Work:
        if isinstance(tensors, Tensor):
            outs, tensors = [outs], [tensors]
        return self._perform(torch_plans.all_gather_list, opts, tensors, outs)

    @never_traced
    def all_gather_single(self, out: Tensor, source: Tensor, opts: Any = None) -> Work:
        if self._try_fast_path(opts, Collective.ALL_GATHER, ReduceOp.SUM, 0, source, out):
            return work.Finished([out])
        return self._perform(torch_plans.all_gather, opts, [out], [source])

    @never_traced
    def all_gather_single_coalesced(
        self, outs: list[Tensor], sources: list[Tensor], opts: Any = None
    ) -> Work:
        return self._perform(torch_plans.all_gather, opts, outs, sources)

    @never_traced
    def broadcast(self, tensors: Any, opts: Any = None, timeout: Any = None, root: int = 0) -> Work:
        root = opts.rootRank if isinstance(opts, dist.BroadcastOptions) else opts or root
        tensors = _listed(tensors)
        if len(tensors) == 1 and self._try_fast_path(
            opts, Collective.BROADCAST, ReduceOp.SUM, root, *tensors * 2
        ):
            return work.Finished(tensors)
        return self._perform(torch_plans.broadcast, opts, tensors, root)

    @never_traced
    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Work:
        limit = opts if isinstance(opts, timedelta) else getattr(opts, "timeout", timeout)
        return self._perform(torch_plans.barrier, opts, [], limit)

    @never_traced
    def alltoall(self, outs: list[Tensor], sources: list[Tensor], *options: Any) -> Work:
        """Runs the list form of all-to-all synchronously, using gloo's single-tensor form.

        gloo may lack the list form. torch's own callers avoid it on gloo, but they recognise gloo
        by the backend's name, so they do call it on this backend.
        """
        sizes = [[tensor.numel() for tensor in tensors] for tensors in (outs, sources)]
        outgoing = torch.cat([source.detach().reshape(-1) for source in sources])
        incoming = outgoing.new_empty(sum(sizes[0]))
        self._gloo.alltoall_base(incoming, outgoing, *sizes, dist.AllToAllOptions()).wait()
        for out, part in zip(outs, incoming.split(sizes[0]), strict=True):
            flat.write_back(part, out.data)
        return work.Finished(outs)

    # These are forwarded explicitly to avoid a deadlock. The inherited methods would enter gloo
    # with the GIL held, and wait for one of gloo's locks. gloo's thread may hold that lock while it
    # waits for the GIL, which it needs to free the previous call's tensors.
    all_to_all_single = _forward_to_gloo("alltoall_base")
    gather, scatter = _forward_to_gloo("gather"), _forward_to_gloo("scatter")

    # The names that these methods had before torch 2.13.
    alltoall_base = all_to_all_single
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced

    def _try_fast_path(
        self,
        opts: Any,
        collective: Collective,
        op: ReduceOp,
        root: int,
        source: Tensor,
        out: Tensor,
    ) -> bool:
        """Runs a synchronous call on the fast path if possible, and returns whether it did."""
        comm = communicator.communicators.get(id(self))
        run = None if comm is None or getattr(opts, "asyncOp", True) else comm.fast_path_into
        return run is not None and root >= 0 and run(collective, op, root, source, out)

    def _perform(
        self, planner: Callable[..., work.Plan], opts: Any, tensors: list[Tensor], *rest: Any
    ) -> Work:
        """Runs a call on the general path, and returns its `Work`.

        `planner` is a function from `torch_plans`. It is called with the communicator, `tensors`
        and `rest`. The call is asynchronous unless `opts.asyncOp` is false.
        """
        comm, async_op = communicator.communicator_for(self), bool(getattr(opts, "asyncOp", True))
        used: list[Tensor] = []

        def checked(*given: Any) -> work.Plan:
            plan = planner(*given)
            used.extend(plan.tensors)
            if used and not used[0].is_cpu:
                self._check_is_only_backend()
            return plan

        result: Work = perform(checked, comm, tensors, async_op, *rest, for_cpp=True)
        if not async_op:
            return work.Finished(result)
        c10d_internals.register_in_flight(used, result)
        return result

    def _check_is_only_backend(self) -> None:
        """Raises PlatformError if the group was created with another backend beside this one.

        Given "cpu:accel,cuda:nccl", torch silently drops NCCL and sends CUDA tensors here.
        """
        named = dist.get_backend_config(self) if c10d_internals.is_in_world(self) else ""
        if any(entry and not entry.endswith(f":{NAME}") for entry in named.split(",")):
            raise PlatformError(
                f"torch cannot combine the backend {NAME} with another, as in {named!r}:"
                f" give the CPU a group of its own, with new_group(backend={NAME!r})"
            )


def _unwrapped(value: Any) -> Any:
    """Prepares an argument for gloo, by waiting for any functional collective's result in it.

    Raises TypeError for a tensor that only wraps other tensors, such as a DTensor.
    """
    if isinstance(value, list | tuple):
        return [_unwrapped(each) for each in value]
    if not isinstance(value, Tensor):
        return value
    if torch_internals.is_wrapper(value := torch_internals.wait_and_unwrap(value)):
        raise TypeError(f"gloo cannot take a {type(value).__name__}, which only wraps its values")
    return value


def _listed(tensors: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _options(kind: Callable[[], Any], **fields: object) -> Any:
    """Creates a torch options object of type `kind`, and sets the fields that are not None."""
    options = kind()
    for name, value in fields.items():
        if value is not None:
            setattr(options, name, value)
    return options
