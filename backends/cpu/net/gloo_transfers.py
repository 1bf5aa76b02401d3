"""Moves the data of sequence-parallel matmuls over gloo, while the matmuls run.

A sequence is a matrix whose rows are split evenly among the ranks, and a part is one rank's rows.
`accel.comm.transfers` defines the interface.

Each part is sent directly from one rank to another. gloo's network thread receives it into its
final place, and the link's helper thread posts the sends and receives and waits for them. The
helper sends to one peer at a time, so the first part arrives early and its matmul can start.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from accel.comm.transfers import Multiply, SequenceSpec, Transfers, Wait
from accel.ops import ReduceOp

from ..gloo.helper_thread import Job
from ..gloo.link import Link, Tag, Transfer
from ..kernels.native import ReduceInto

#: The smallest part that uses this path. Below it, handing work to the helper thread costs as much
#: time as the overlap saves.
MIN_BYTES = 256 << 10
#: The size of the largest sequence whose buffers are kept for reuse.
MAX_KEPT_BYTES = 32 << 20


class Scratch:
    """Buffers that are reused across calls, because page faults slow receives into new memory."""

    def __init__(self) -> None:
        self._kept: dict[str, Tensor] = {}

    def sequence(self, spec: SequenceSpec, purpose: str) -> Tensor:
        """Returns an uninitialised matrix for a whole sequence, with one buffer per `purpose`."""
        nbytes = spec.comm.size * spec.part_bytes
        if nbytes > MAX_KEPT_BYTES:
            return spec.new_sequence()
        if len(self._kept.get(purpose, ())) < nbytes:
            with torch.inference_mode(False):
                self._kept[purpose] = spec.new_sequence().view(-1).view(torch.uint8)
        return self._kept[purpose][:nbytes].view(spec.dtype).view(-1, spec.width)


class GlooTransfers(Transfers):
    """The all-gather and reduce-scatter of one forward or backward pass, as pairwise exchanges."""

    def __init__(
        self, spec: SequenceSpec, link: Link, scratch: Scratch, reduce: ReduceInto
    ) -> None:
        super().__init__(spec)
        self._link, self._scratch, self._reduce = link, scratch, reduce

    @contextlib.contextmanager
    def running(self, results: Sequence[Tensor]) -> Iterator[None]:
        with self._link:
            yield

    def gather(self, part: Tensor) -> tuple[Tensor, Iterator[slice]]:
        spec, rank = self.spec, self.spec.comm.rank
        whole = self._scratch.sequence(spec, "gathered")
        parts = whole.chunk(spec.comm.size)
        parts[rank].copy_(part)
        swaps = {
            src: self._swap(Tag.COLLECT, parts[rank], dst, parts[src], src)
            for dst, src in spec.steps()
        }

        def spans() -> Iterator[slice]:
            yield spec.span(rank)
            for src, swap in swaps.items():
                self._link.join(swap)
                yield spec.span(src)

        return whole, spans()

    def sum(self, multiply: Multiply, out: Tensor) -> Wait:
        spec, rank, swaps = self.spec, self.spec.comm.rank, []
        outgoing = self._scratch.sequence(spec, "outgoing").chunk(spec.comm.size)
        addends = self._scratch.sequence(spec, "incoming").chunk(spec.comm.size)
        for dst, src in spec.steps():
            multiply(spec.span(dst), outgoing[dst])
            swaps.append(self._swap(Tag.SCATTER, outgoing[dst], dst, addends[src], src))
        multiply(spec.span(rank), addends[rank])

        def wait() -> None:
            for swap in swaps:
                self._link.join(swap)
            self._reduce(ReduceOp.SUM, [addend.view(-1) for addend in addends], out.view(-1))

        return wait

    def _swap(self, tag: Tag, outgoing: Tensor, dst: int, incoming: Tensor, src: int) -> Job:
        """Queues a send to `dst` and a receive from `src` on the helper thread."""

        def transfers() -> Iterator[Transfer]:
            arrival = self._link.recv(incoming, src, tag)
            yield self._link.send(outgoing, dst, tag)
            yield arrival

        return self._link.wait_in_background(transfers())
