"""Defines the reducer for ranks on one host, which exchanges data through shared memory.

This module only passes calls to the C++ extension. The algorithms are in csrc/all_reduce.cpp and
csrc/one_way.cpp.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from accel.comm import call_queue
from accel.comm.communicator import Communicator
from accel.comm.faults import Fault, fault_error
from accel.comm.members import Members
from accel.comm.reducer import METHODS, Call, FastPathInto, Reducer
from accel.comm.signature import mismatch_error
from accel.comm.transfers import SequenceSpec, Transfers
from accel.ops import Collective, ReduceOp
from accel.tensors.norm import Norm

from .. import _native
from ..kernels import native, native_norm
from .segment import Segment
from .transfers import SharedSequences

# The chunk size for an all-reduce whose cores are busy with other work. It needs fewer barriers.
_LONG_STEP_BYTES = 2 << 20


@dataclass(frozen=True)
class Watcher:
    """The callbacks with which the C++ channel detects dead or late ranks, and raises errors.

    csrc/channel.cpp calls these methods by name.
    """

    segment: Segment
    members: Members
    #: The ranks whose death can be detected. Ranks that are threads of this process are left out,
    #: because a process cannot detect its own file locks.
    other_processes: Sequence[int]
    timeout: Callable[[], float]
    comm: Communicator

    def tick(self, channel: _native.Channel, seconds_waited: float) -> None:
        """Fails the channel if a rank has died or timed out. C++ calls this regularly in a wait.

        C++ also calls it between the rounds of a long collective, with `seconds_waited` 0.
        """
        if not seconds_waited:
            return
        gone = [rank for rank in self.other_processes if not self.segment.is_held_by(rank)]
        # Check the barrier after the locks. A rank may exit once the barrier is complete, and that
        # is not a failure.
        absent = channel.absent()
        if absent and gone:
            channel.fail(Fault.LOST, gone)
        elif absent and seconds_waited > self.timeout():
            channel.fail(Fault.TIMED_OUT, absent)

    def raise_mismatch(self, channel: _native.Channel) -> None:
        """Raises the error for ranks that made different calls, listing each rank's call."""
        signatures = [channel.signature(rank) for rank in range(self.members.size)]
        raise mismatch_error(self.members, signatures)

    def raise_fault(self, channel: _native.Channel) -> None:
        """Marks the group as failed with the channel's recorded fault, and raises the error."""
        fault, culprits = channel.failure()
        self.comm.fail(fault_error(Fault(fault), culprits, self.members, self.timeout()))
        self.comm.check_failure()


class ShmReducer(Reducer):
    name = "shm"
    collectives = METHODS

    def __init__(
        self, watcher: Watcher, chunk_bytes: int | None, cores: float, instruction_set: str
    ) -> None:
        """Maps the shared memory, or raises OSError. `cores` is the number of cores per rank."""
        rank, size = watcher.members.rank, watcher.members.size
        self._cores, crowded = cores, cores < 1
        usual = chunk_bytes or _default_chunk_bytes(size, crowded)
        chunks = usual, chunk_bytes or max(usual, _LONG_STEP_BYTES)
        address = watcher.segment.map(_native.segment_bytes(size, chunks), rank)
        table = native.torch_table(instruction_set)
        self._instruction_set = instruction_set
        self._sequences: SharedSequences | None = None
        self.channel = _native.Channel(
            address, rank, size, chunks, crowded, instruction_set, table, watcher,
            Fault.INTERRUPTED,
        )  # fmt: skip
        self._norms = native_norm.Norms(self.channel, instruction_set, size)
        self.fast_path = self.channel.fast_path
        self.fast_path_into = _fast_path_into(self.channel, instruction_set)
        self.fast_path_norm = self._norms.fast_path

    def all_reduce(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        # A background call competes for cores if torch's threads can fill them all, as in DDP's
        # backward pass. The channel then uses larger chunks.
        shares_cores = call_queue.is_background() and torch.get_num_threads() >= self._cores
        self.channel.all_reduce(self._reduction(call, source, out), shares_cores)

    def reduce_scatter(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        self.channel.reduce_scatter(self._reduction(call, source, out))

    def all_gather(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        self.channel.all_gather(_movement(call, source, out))

    def broadcast(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        self.channel.broadcast(_movement(call, source, out), call.root)

    def fuses(self, call: Call, width: int) -> bool:
        return self._norms.fuses(call.numel, width, call.dtype.itemsize)

    def all_reduce_rms_norm(
        self, call: Call, source: torch.Tensor, norm: Norm, out: torch.Tensor, total: torch.Tensor
    ) -> None:
        norm_job = native_norm.job(self._instruction_set, norm, out, total)
        self.channel.sum_and_norm(self._reduction(call, source, total), norm_job)

    def transfers(self, spec: SequenceSpec) -> Transfers | None:
        if self._sequences is None:
            self._sequences = SharedSequences(native.reduce_with(self._instruction_set))
        return self._sequences.transfers(spec)

    def close(self) -> None:
        self.channel.close()
        self._sequences = None

    def _reduction(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> "_native.Job":
        """Describes a reduction in the form that the C++ channel takes."""
        kernel = native.kernel(self._instruction_set, call.dtype, call.op)
        return call.signature.pack(), kernel, source.data_ptr(), out.data_ptr(), out.nbytes


def _fast_path_into(channel: _native.Channel, instruction_set: str) -> FastPathInto:
    """Returns `Reducer.fast_path_into`, which runs a call if it can, and returns whether it did."""

    def run(
        collective: Collective, op: ReduceOp, root: int, source: torch.Tensor, out: torch.Tensor
    ) -> bool:
        plan = native.plan(instruction_set, collective, op, root, source.dtype)
        if plan is None or out.dtype is not source.dtype:
            return False
        return channel.fast_path_into(collective, root, plan, source, out)

    return run


def _movement(call: Call, source: torch.Tensor, out: torch.Tensor) -> "_native.Job":
    """Describes an all-gather or a broadcast in the form that the C++ channel takes."""
    return call.signature.pack(), None, source.data_ptr(), out.data_ptr(), source.nbytes


def _default_chunk_bytes(size: int, crowded: bool) -> int:
    # These sizes come from measurements. Several chunks are in use at once, and should fit in a
    # core's private cache. If there are more ranks than cores (`crowded`), each barrier costs a
    # round of context switches, so it matters more to have few barriers.
    if crowded:
        return 1 << 20
    return 256 << 10 if size < 4 else max(128 << 10, size * 4096)
