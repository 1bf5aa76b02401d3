"""Moves a sequence between ranks, for the matmuls that produce or consume it.

A sequence is a matrix here, with an equal run of rows for each rank: its part. A span is any run of
its rows. Reducers offer the `Transfers` that suit their transport.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops import Collective, ReduceOp
from . import dispatch, work
from .communicator import Communicator
from .dispatch import Reduction

EVERYTHING = slice(None)
#: A sum in the background has no shorter piece, whose matmul would mostly read the weight.
LEAST_ROWS = 256

Wait = Callable[[], object]
#: Writes this rank's addends for a span into the tensor.
Multiply = Callable[[slice, Tensor], object]


class SequenceSpec(NamedTuple):
    """The forward or the backward of one matmul. All ranks have the same, on their own devices."""

    comm: Communicator
    #: Of a part.
    rows: int
    width: int
    dtype: torch.dtype
    device: torch.device
    fuse: bool

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    @property
    def part_bytes(self) -> int:
        return self.rows * self.row_bytes

    def new_sequence(self) -> Tensor:
        rows = self.comm.size * self.rows
        return torch.empty(rows, self.width, dtype=self.dtype, device=self.device)

    def span(self, rank: int, piece: slice | None = None) -> slice:
        """A rank's part, or that piece of it."""
        first, piece = rank * self.rows, piece or slice(0, self.rows)
        return slice(first + piece.start, first + piece.stop)

    def pieces(self, most_bytes: int) -> list[slice]:
        """Cuts a part into as few and as equal runs of rows as keep within that size."""
        count = -(-self.rows // (most_bytes // self.row_bytes))
        return [
            slice(self.rows * at // count, self.rows * (at + 1) // count) for at in range(count)
        ]

    def steps(self) -> list[tuple[int, int]]:
        """The rank to give to and the rank to take from. In a turn, no two ranks choose alike."""
        rank, size = self.comm.rank, self.comm.size
        return [((rank + turn) % size, (rank - turn) % size) for turn in range(1, size)]


class Transfers:
    """With plain collectives. A pass may gather once and then sum once, within `running`."""

    #: Whether the pass keeps the group's turn, so that no other comes between its transfers.
    holds_the_queue = True

    def __init__(self, spec: SequenceSpec) -> None:
        self.spec = spec
        self._sums = Reduction(spec.comm, ReduceOp.SUM, True, collective=Collective.REDUCE_SCATTER)

    @contextlib.contextmanager
    def running(self, results: Sequence[Tensor]) -> Iterator[None]:
        """`results` are what the pass writes."""
        yield

    def gather(self, part: Tensor) -> tuple[Tensor, Iterator[slice]]:
        """Begins to gather. Returns the sequence, and its spans as they arrive: take them all."""
        whole = self.spec.new_sequence()
        self._start(functools.partial(dispatch.all_gather, self.spec.comm), part, whole)
        return whole, iter([EVERYTHING])

    def sum(self, multiply: Multiply, out: Tensor) -> Wait:
        """After the wait, `out` has the sum of all ranks' addends for this rank's part."""
        multiply(EVERYTHING, addends := self.spec.new_sequence())
        return self._start(self._reduce_scatter, addends, out)

    def _multiply_piece(self, multiply: Multiply, piece: slice, addends: Tensor) -> None:
        """That piece of every part."""
        if piece == slice(0, self.spec.rows):
            multiply(EVERYTHING, addends)
            return
        for rank, into in enumerate(addends.chunk(self.spec.comm.size)):
            multiply(self.spec.span(rank, piece), into)

    def _reduce_scatter(self, addends: Tensor, out: Tensor) -> None:
        self._sums.into(addends, out)

    def _start(self, call: Callable[[Tensor, Tensor], None], source: Tensor, out: Tensor) -> Wait:
        self.spec.comm.run(functools.partial(call, source, out))
        return lambda: None


class InBackground(Transfers):
    """With asynchronous collectives: on a side stream, or on the group's thread."""

    holds_the_queue = False

    def gather(self, part: Tensor) -> tuple[Tensor, Iterator[slice]]:
        spec, comm, whole = self.spec, self.spec.comm, self.spec.new_sequence()
        whole[spec.span(comm.rank)] = part

        def send(root: int, tensor: Tensor, _: Tensor) -> None:
            dispatch.broadcast(comm, tensor, root)

        parts = enumerate(whole.chunk(comm.size))
        waits = [self._start(functools.partial(send, root), t, t) for root, t in parts]

        def spans() -> Iterator[slice]:
            yield spec.span(comm.rank)
            for rank, wait in enumerate(waits):
                wait()
                if rank != comm.rank:
                    yield spec.span(rank)

        return whole, spans()

    def sum(self, multiply: Multiply, out: Tensor) -> Wait:
        # A sum needs every rank's addend, its own too, so a piece travels while the next is made.
        # Nothing may hide the last one's transfer, so it is the smaller.
        rows, size, room, waits = self.spec.rows, self.spec.comm.size, self.spec.new_sequence(), []
        last = rows // 4 if rows // 4 >= LEAST_ROWS else 0
        for piece in [slice(0, rows - last), slice(rows - last, rows)][: 1 + bool(last)]:
            addends = room[size * piece.start : size * piece.stop]
            self._multiply_piece(multiply, piece, addends)
            waits.append(self._start(self._reduce_scatter, addends, out[piece]))
        return lambda: [wait() for wait in waits]

    def _start(self, call: Callable[[Tensor, Tensor], None], source: Tensor, out: Tensor) -> Wait:
        job = functools.partial(call, source, out)
        return work.start(self.spec.comm, work.Plan(job, (source, out))).wait


def transfers_for(spec: SequenceSpec) -> Transfers:
    """Collective. The caller has the turn."""
    offers = (
        reducer.transfers(spec) for reducer in spec.comm.reducers(spec.device) if spec.part_bytes
    )
    return next(filter(None, offers), None) or Transfers(spec)
