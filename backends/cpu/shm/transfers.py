"""Matmuls that read their operands from shared memory, and write their products to it.

Their own loads and stores are then the transfer, which needs no thread and no core of its own.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from accel.base import log
from accel.comm import dispatch
from accel.comm.communicator import Communicator
from accel.comm.dispatch import Reduction
from accel.comm.transfers import EVERYTHING, Multiply, SequenceSpec, Transfers, Wait
from accel.ops import ReduceOp

from ..kernels.native import ReduceInto
from .segment import Address, Segment

#: For a smaller part, the barriers cost more than the copies that they spare.
LEAST_BYTES = 256 << 10
#: For each rank, in each of the two matrices.
MOST_BYTES = 32 << 20

_ADDRESS_BYTES = 128


class SharedMatrix:
    """Memory that all ranks map. It grows with what is asked of it."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._can_grow = True

    def with_rows(self, spec: SequenceSpec, rows: int) -> Tensor | None:
        """Collective. None on all ranks if one cannot have that much."""
        nbytes = rows * spec.row_bytes
        if self._can_grow and len(self._memory) < nbytes:
            wanted = min(1 << (nbytes - 1).bit_length(), spec.comm.size * MOST_BYTES)
            with torch.inference_mode(False):
                larger = _share(spec.comm, wanted)
            self._can_grow = larger is not None
            self._memory = self._memory if larger is None else larger
        if len(self._memory) < nbytes:
            return None
        return self._memory[:nbytes].view(spec.dtype).view(rows, -1)


class SharedSequences:
    def __init__(self, reduce: ReduceInto) -> None:
        self.gathered, self.addends, self.reduce = SharedMatrix(), SharedMatrix(), reduce

    def transfers(self, spec: SequenceSpec) -> Transfers | None:
        suits = spec.part_bytes >= LEAST_BYTES and spec.comm.size * spec.row_bytes <= MOST_BYTES
        return ShmTransfers(spec, self) if spec.fuse and suits else None


class ShmTransfers(Transfers):
    """No peer is still reading the pass before: each has since agreed on this one."""

    def __init__(self, spec: SequenceSpec, shared: SharedSequences) -> None:
        super().__init__(spec)
        self._shared = shared

    def gather(self, part: Tensor) -> tuple[Tensor, Iterator[slice]]:
        spec, fits = self.spec, self.spec.part_bytes <= MOST_BYTES
        whole = self._shared.gathered.with_rows(spec, spec.comm.size * spec.rows) if fits else None
        if whole is None:
            return super().gather(part)
        whole[spec.span(spec.comm.rank)] = part

        def spans() -> Iterator[slice]:
            self._barrier()
            yield EVERYTHING

        return whole, spans()

    def sum(self, multiply: Multiply, out: Tensor) -> Wait:
        spec, rank, size = self.spec, self.spec.comm.rank, self.spec.comm.size
        *earlier, last = spec.pieces(MOST_BYTES // size)
        matrix = self._shared.addends.with_rows(spec, size * size * (last.stop - last.start))
        if matrix is None:
            return super().sum(multiply, out)

        def by_rank(piece: slice) -> Sequence[Tensor]:
            return matrix[: size * size * (piece.stop - piece.start)].chunk(size)

        def add(piece: slice) -> None:
            self._barrier()
            addends = [theirs.chunk(size)[rank] for theirs in by_rank(piece)]
            self._shared.reduce(ReduceOp.SUM, addends, out[piece])

        for piece in earlier:
            self._multiply_piece(multiply, piece, by_rank(piece)[rank])
            add(piece)
            self._barrier()
        self._multiply_piece(multiply, last, by_rank(last)[rank])
        return lambda: add(last)

    def _barrier(self) -> None:
        dispatch.barrier(self.spec.comm)


def _share(comm: Communicator, nbytes: int) -> Tensor | None:
    record = bytearray(_ADDRESS_BYTES)
    segment = memory = None
    if comm.rank == 0:
        with _doing_without():
            segment = Segment.create()
            record[:] = json.dumps(segment.address).encode().ljust(_ADDRESS_BYTES)
    dispatch.broadcast(comm, torch.frombuffer(record, dtype=torch.uint8), 0)
    if record[0]:
        with _doing_without():
            segment = segment or Segment.open(Address(*json.loads(record)))
            segment.map(nbytes, comm.rank)
            memory = torch.frombuffer(segment.memory, dtype=torch.uint8)
    (have_all,) = Reduction(comm, ReduceOp.MIN, False).of_numbers([memory is not None])
    return memory if have_all else None


@contextlib.contextmanager
def _doing_without() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        log.warn_once(f"accel's sequence-parallel matmuls do without memory of their own: {error}")
