"""Parts of a sequence that travel straight between two ranks, while the matmuls go on.

gloo's own thread reads each into its final place. The link's helper does the rest. It sends to one
peer after the other, so that the first part arrives early, rather than all of them late.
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

#: For a smaller part, the turns of the helper cost as much as they hide.
LEAST_BYTES = 256 << 10
#: The longest sequence for which memory is kept between passes.
MOST_KEPT_BYTES = 32 << 20


class Scratch:
    """Memory that is kept, because page faults in fresh memory slow the transfers into it."""

    def __init__(self) -> None:
        self._kept: dict[str, Tensor] = {}

    def sequence(self, spec: SequenceSpec, purpose: str) -> Tensor:
        nbytes = spec.comm.size * spec.part_bytes
        if nbytes > MOST_KEPT_BYTES:
            return spec.new_sequence()
        if len(self._kept.get(purpose, ())) < nbytes:
            with torch.inference_mode(False):
                self._kept[purpose] = spec.new_sequence().view(-1).view(torch.uint8)
        return self._kept[purpose][:nbytes].view(spec.dtype).view(-1, spec.width)


class GlooTransfers(Transfers):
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
        spec, rank, whole = (
            self.spec,
            self.spec.comm.rank,
            self._scratch.sequence(self.spec, "gathered"),
        )
        parts = whole.chunk(spec.comm.size)
        parts[rank].copy_(part)
        swaps = {
            giver: self._swap(Tag.COLLECT, parts[rank], taker, parts[giver], giver)
            for taker, giver in spec.steps()
        }

        def spans() -> Iterator[slice]:
            yield spec.span(rank)
            for giver, swap in swaps.items():
                self._link.join(swap)
                yield spec.span(giver)

        return whole, spans()

    def sum(self, multiply: Multiply, out: Tensor) -> Wait:
        spec, rank, swaps = self.spec, self.spec.comm.rank, []
        outgoing = self._scratch.sequence(spec, "outgoing").chunk(spec.comm.size)
        addends = self._scratch.sequence(spec, "incoming").chunk(spec.comm.size)
        for taker, giver in spec.steps():
            multiply(spec.span(taker), outgoing[taker])
            swaps.append(self._swap(Tag.SCATTER, outgoing[taker], taker, addends[giver], giver))
        multiply(spec.span(rank), addends[rank])

        def wait() -> None:
            for swap in swaps:
                self._link.join(swap)
            self._reduce(ReduceOp.SUM, [addend.view(-1) for addend in addends], out.view(-1))

        return wait

    def _swap(self, tag: Tag, outgoing: Tensor, taker: int, incoming: Tensor, giver: int) -> Job:
        def transfers() -> Iterator[Transfer]:
            arrival = self._link.recv(incoming, giver, tag)
            yield self._link.send(outgoing, taker, tag)
            yield arrival

        return self._link.wait_in_background(transfers())
