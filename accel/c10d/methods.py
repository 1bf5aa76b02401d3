"""Implements the collectives of the torch.distributed backend "accel".

`Methods` is mixed into two classes: a `Backend` from torch 2.14, and a `ProcessGroup` before that.
torch calls the same methods on both. Each may first try the fast path, if the call is synchronous.
Otherwise it passes a planner from `reductions.py` or `movements.py` to `_perform`.
"""

import pkgutil
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import AllreduceOptions, BarrierOptions, Work

from ..base import c10d_records
from ..base.torch_internals import is_profiling, never_traced
from ..collectives.symmetric import BufferPool
from ..comm import fast_path, general_path, queued_fast_path
from ..comm.fast_path import AS_TORCH
from ..comm.members import Members
from ..comm.task import Plan
from ..comm.work import Finished
from ..ops import Collective, ReduceOp
from ..platforms.queries import is_torch_equal_or_newer
from ..tensors.arguments import PLAIN_TYPES
from . import movements, reductions
from .messages import MessageMethods
from .profiling import operation
from .reductions import known_op

NAME = "accel"
# A barrier has no result, so all can share one `Work`.
_PASSED = Finished([])
# So can the synchronous calls of this function, which only waits for the `Work`. Making one would
# take an eighth of a small call.
_TORCHS_ALL_REDUCE = c10d_records.code_of("all_reduce")


class Methods(MessageMethods):
    """The backend's operations.

    Like torch's own methods, most also accept a single tensor in place of a list, and a reduce op
    or a root in place of the options object.
    """

    #: The name to which the backend answers.
    alias = NAME
    #: torch's debug mode compares this between ranks.
    collectives_made = 0
    _buffers: BufferPool | None = None

    def connect(self, store: dist.Store, members: Members, timeout: timedelta) -> None:
        """Connects the ranks. `Communicator` finds `gloo` and `mailbox` by these names."""
        connect = pkgutil.resolve_name("accel.backends.cpu.connection:connect")
        self.gloo, self.mailbox = connect(store, members, timeout)

    def hand_over(self, work: Work, tensors: list[Tensor]) -> Work:
        """Returns what torch should get for the `work` of an asynchronous call on `tensors`."""
        return work

    def getBackendName(self) -> str:
        return self.alias

    def abort(self) -> None:
        self._communicator().abort()

    def shutdown(self) -> None:
        self._communicator().close()

    # FSDP2 and DDP take their buffers from these two, but only if the user asks them to.

    def supports_tensor_alloc(self, device: object) -> bool:
        # DDP asks from C++, with a device's index. Older torch cannot then call `allocate_tensor`.
        return isinstance(device, torch.device) or is_torch_equal_or_newer("2.16.0.dev")

    @never_traced
    def allocate_tensor(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        if device.type != "cpu":
            return torch.empty(size, dtype=dtype, device=device)
        comm = self._communicator()
        if self._buffers is None:
            self._buffers = BufferPool()
            comm.on_destroy.append(self._buffers.clear)
        return self._buffers.borrow(comm, size, dtype)

    # Reductions.

    @never_traced
    def allreduce(
        self, tensors: Any, opts: Any = None, timeout: Any = None, op: Any = None
    ) -> Work:
        # The decorator `operation` would add a tenth to the time of a small call.
        if (
            type(opts) is AllreduceOptions
            and type(tensors) is list
            and len(tensors) == 1
            and (comm := self._comm) is not None
            and not is_profiling()
        ):
            tensor, known = tensors[0], known_op(opts.reduceOp)
            if not opts.asyncOp:
                if comm.fast_path(tensor, known, True, AS_TORCH) is not None:
                    self.collectives_made += 1
                    caller = sys._getframe().f_back
                    is_unread = caller and caller.f_code is _TORCHS_ALL_REDUCE
                    return _PASSED if is_unread else Finished([tensor])
            elif work := queued_fast_path.all_reduce_(comm, tensor, known, True, [tensor]):
                self.collectives_made += 1
                return self.hand_over(work, tensors)
        if type(opts) is not AllreduceOptions:
            opts = _options(AllreduceOptions, reduceOp=op if opts is None else opts)
        return self._allreduce(_listed(tensors), opts)

    @operation("all_reduce")
    def _allreduce(self, tensors: list[Tensor], opts: Any) -> Work:
        return self._perform(reductions.all_reduce, opts, tensors, opts.reduceOp)

    allreduce_sparse = allreduce

    @operation("all_reduce")
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        opts = opts or dist.AllreduceCoalescedOptions()
        return self._perform(reductions.all_reduce_coalesced, opts, tensors, opts.reduceOp)

    @operation("reduce")
    def reduce(
        self, tensors: Any, opts: Any = None, op: Any = None, timeout: Any = None, root: int = 0
    ) -> Work:
        if not isinstance(opts, dist.ReduceOptions):
            opts = _options(dist.ReduceOptions, rootRank=opts or root, reduceOp=op)
        tensors = _listed(tensors)
        return self._perform(reductions.reduce, opts, tensors, opts.reduceOp, opts.rootRank)

    @operation("reduce_scatter")
    def reduce_scatter(
        self, outs: Any, parts: Any, opts: Any = None, timeout: Any = None, op: Any = None
    ) -> Work:
        if isinstance(outs, Tensor):
            outs, parts = [outs], [parts]
        if not isinstance(opts, dist.ReduceScatterOptions):
            opts = _options(dist.ReduceScatterOptions, reduceOp=op if opts is None else opts)
        return self._perform(reductions.reduce_scatter_list, opts, outs, parts, opts.reduceOp)

    @operation("reduce_scatter")
    def reduce_scatter_single(self, out: Tensor, source: Tensor, opts: Any = None) -> Work:
        opts = opts or dist.ReduceScatterOptions()
        op = known_op(opts.reduceOp)
        if op and self._try_fast_path(opts, Collective.REDUCE_SCATTER, op, 0, source, out):
            return Finished([out])
        return self._perform(reductions.reduce_scatter, opts, [out], [source], opts.reduceOp)

    @operation("reduce_scatter")
    def reduce_scatter_single_coalesced(
        self, outs: list[Tensor], sources: list[Tensor], opts: Any = None
    ) -> Work:
        opts = opts or dist.ReduceScatterOptions()
        return self._perform(reductions.reduce_scatter, opts, outs, sources, opts.reduceOp)

    # Collectives that do not reduce.

    @operation("all_gather")
    def allgather(self, outs: Any, tensors: Any, opts: Any = None, timeout: Any = None) -> Work:
        if isinstance(tensors, Tensor):
            outs, tensors = [outs], [tensors]
        return self._perform(movements.all_gather_list, opts, tensors, outs)

    @operation("all_gather")
    def all_gather_single(self, out: Tensor, source: Tensor, opts: Any = None) -> Work:
        if self._try_fast_path(opts, Collective.ALL_GATHER, ReduceOp.SUM, 0, source, out):
            return Finished([out])
        return self._perform(movements.all_gather, opts, [out], [source])

    @operation("all_gather")
    def all_gather_single_coalesced(
        self, outs: list[Tensor], sources: list[Tensor], opts: Any = None
    ) -> Work:
        return self._perform(movements.all_gather, opts, outs, sources)

    @operation("all_gather")
    def allgather_coalesced(
        self, outs: list[list[Tensor]], sources: list[Tensor], opts: Any = None
    ) -> Work:
        return self._perform(movements.all_gather_coalesced, opts, sources, outs)

    @operation("broadcast")
    def broadcast(self, tensors: Any, opts: Any = None, timeout: Any = None, root: int = 0) -> Work:
        root, tensors = _root(opts, root), _listed(tensors)
        if len(tensors) == 1 and self._try_fast_path(
            opts, Collective.BROADCAST, ReduceOp.SUM, root, *tensors * 2
        ):
            return Finished(tensors)
        index = getattr(opts, "rootTensor", 0)
        return self._perform(movements.broadcast, opts, tensors, root, index)

    @operation("gather")
    def gather(
        self, outs: Any, tensors: Any, opts: Any = None, timeout: Any = None, root: int = 0
    ) -> Work:
        if isinstance(tensors, Tensor):
            outs, tensors = [outs], [tensors]
        return self._perform(movements.gather, opts, tensors, outs, _root(opts, root))

    @operation("gather")
    def gather_single(self, out: Tensor, source: Tensor, opts: Any = None) -> Work:
        return self._perform(movements.gather_single, opts, [source], out, _root(opts, 0))

    @operation("scatter")
    def scatter(
        self, outs: Any, parts: Any, opts: Any = None, timeout: Any = None, root: int = 0
    ) -> Work:
        if isinstance(outs, Tensor):
            outs, parts = [outs], [parts]
        return self._perform(movements.scatter, opts, outs, parts, _root(opts, root))

    @operation("all_to_all")
    def alltoall(self, outs: list[Tensor], sources: list[Tensor], opts: Any = None) -> Work:
        return self._perform(movements.all_to_all, opts, sources, outs)

    @operation("all_to_all")
    def all_to_all_single(
        self,
        out: Tensor,
        source: Tensor,
        out_rows: Sequence[int],
        source_rows: Sequence[int],
        opts: Any = None,
        timeout: Any = None,
    ) -> Work:
        is_even = not (len(out_rows) or len(source_rows))
        if is_even and self._try_fast_path(
            opts, Collective.ALL_TO_ALL, ReduceOp.SUM, 0, source, out
        ):
            return Finished([out])
        planner = movements.all_to_all_single
        return self._perform(planner, opts, [source], out, source_rows, out_rows)

    @never_traced
    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Work:
        if (
            type(opts) is BarrierOptions
            and not (opts.asyncOp or is_profiling())
            and opts.timeout.days < 0  # none was given
            and (comm := self._comm) is not None
            and fast_path.barrier(comm)
        ):
            self.collectives_made += 1
            return _PASSED
        return self._barrier(opts, _timeout(opts, timeout))

    @operation("barrier")
    def _barrier(self, opts: Any, timeout: timedelta | None) -> Work:
        return self._perform(movements.barrier, opts, [], timeout)

    @operation("monitored_barrier")
    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Runs a barrier. Its error names all the absent ranks, whatever `wait_all_ranks` says."""
        comm = self._communicator()
        general_path.perform(movements.monitored_barrier, comm, [], False, _timeout(timeout, None))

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
        comm = self._comm
        if comm is None or getattr(opts, "asyncOp", True) or type(source) not in PLAIN_TYPES:
            return False
        if source.dim() > 1:
            if collective is Collective.ALL_TO_ALL and not _splits_evenly(comm.size, source, out):
                return False
            source = _shapeless(source.data)
        run = comm.fast_path_into
        return run is not None and root >= 0 and run(collective, op, root, source, out)

    def _perform(
        self, planner: Callable[..., Plan], opts: Any, tensors: list[Tensor], *rest: Any
    ) -> Work:
        """Runs a call on the general path, and returns its `Work`.

        `planner` is called with the communicator, `tensors` and `rest`. The call is asynchronous
        unless `opts.asyncOp` is false.
        """
        comm, plans = self._communicator(), []

        def recorded(*given: Any) -> Plan:
            plans.append(plan := planner(*given))
            self.check_device(plan.device)
            return plan

        async_op = bool(getattr(opts, "asyncOp", True))
        result = general_path.perform(recorded, comm, tensors, async_op, *rest, for_cpp=True)
        return self.hand_over(result, plans[0].tensors) if async_op else Finished(result)


def _shapeless(tensor: Tensor) -> Tensor:
    """Returns a contiguous tensor as a vector, because the backend does not compare shapes."""
    is_flat = tensor.dim() < 2 or tensor.layout is not torch.strided or tensor.is_nested
    return tensor if is_flat or not tensor.is_contiguous() else tensor.view(-1)


def _splits_evenly(size: int, *tensors: Tensor) -> bool:
    return all(t.dim() and not t.is_nested and not len(t) % size for t in tensors)


def _listed(tensors: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _root(opts: Any, default: int) -> int:
    root: int = default if opts is None else getattr(opts, "rootRank", opts)
    return root


def _timeout(opts: Any, default: timedelta | None) -> timedelta | None:
    return opts if isinstance(opts, timedelta) else getattr(opts, "timeout", default)


def _options(kind: Callable[[], Any], **fields: object) -> Any:
    """Creates a torch options object of type `kind`, and sets the fields that are not None."""
    options = kind()
    for name, value in fields.items():
        if value is not None:
            setattr(options, name, value)
    return options
