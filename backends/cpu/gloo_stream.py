"""Large tensors over gloo, in their own dtype and with the fewest bytes on the wire.

The tensor is cut into one span per rank, its owner. Each rank sends a peer its values of that
peer's span; the owner reduces them and sends the result to all. Two ranks instead swap the whole
tensor and both reduce it, which is the same number of bytes in one trip.

Spans go a piece at a time, with two pieces under way. Receives are posted well before the matching
sends: gloo then writes on the sender's own thread, while its network thread is reading.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import torch

from accel.ops import ReduceOp

from .link import Link, Tag, Transfer
from .native import ReduceInto

_CHUNK_BYTES = 8 << 20
_DEPTH = 2


class _Round(NamedTuple):
    number: int
    #: What must finish before this rank's piece is reduced, and before the call returns.
    before_reducing: list[Transfer]
    before_returning: list[Transfer]


class Stream:
    def __init__(self, link: Link, chunk_bytes: int | None, reduce: ReduceInto) -> None:
        self._link, self._reduce = link, reduce
        self._peers = link.members.peers
        size = link.members.size
        self._piece_bytes = max(8, (chunk_bytes or _CHUNK_BYTES) // size // 8 * 8)
        # Pages that are never received into, such as this rank's own row, cost nothing.
        scratch = torch.empty(_DEPTH, size, self._piece_bytes, dtype=torch.uint8, device="cpu")
        self._slots = [list(slot) for slot in scratch]

    def prepare(self, index: int = 0) -> list[Transfer]:
        """Posts a round's receives. They fit any piece, so ranks need not agree on the call yet."""
        slot = self._slots[index % _DEPTH]
        return [self._link.recv(slot[peer], peer, Tag.SCATTER) for peer in self._peers]

    def cancel(self, prepared: list[Transfer] | None, waiting: Sequence[bool]) -> None:
        """After a mismatch, fills the receives of the ranks that had prepared."""
        link, filler = self._link, self._slots[0][self._link.members.rank][:1]
        sends = [link.send(filler, peer, Tag.SCATTER) for peer in self._peers if waiting[peer]]
        link.supervise(lambda: link.block_on([*sends, *(prepared or ())]))

    def run(
        self, prepared: list[Transfer], op: ReduceOp, source: torch.Tensor, out: torch.Tensor
    ) -> None:
        link, peers = self._link, self._peers
        me, size = link.members.rank, link.members.size
        swap = size == 2
        span = source.numel() if swap else -(-source.numel() // size)
        step = self._piece_bytes // source.dtype.itemsize
        rounds = -(-span // step)

        def piece(tensor: torch.Tensor, owner: int, index: int) -> torch.Tensor:
            start = 0 if swap else owner * span
            return tensor[start + index * step : start + min((index + 1) * step, span)]

        def scatter(index: int, arrivals: list[Transfer]) -> _Round:
            pieces = [piece(source, peer, index) for peer in peers]
            sends = [link.send(x, peer, Tag.SCATTER) for x, peer in zip(pieces, peers, strict=True)]
            if swap:
                return _Round(index, arrivals + sends, [])
            # In place, these are the buffers being sent. An owner answers only after reading them.
            answers = pieces if out is source else [piece(out, peer, index) for peer in peers]
            collects = [
                link.recv(x, peer, Tag.COLLECT) for x, peer in zip(answers, peers, strict=True)
            ]
            return _Round(index, arrivals, sends + collects)

        def reduce(index: int) -> torch.Tensor:
            result = piece(out, me, index)
            if nbytes := result.nbytes:
                parts = [row[:nbytes].view(source.dtype) for row in self._slots[index % _DEPTH]]
                parts[me] = result if out is source else piece(source, me, index)
                self._reduce(op, parts, result)
            return result

        def finish() -> None:
            unfinished: list[Transfer] = []
            while under_way:
                index, before_reducing, before_returning = under_way.popleft()
                link.block_on(before_reducing)
                result = reduce(index)
                arrivals = self.prepare(index + _DEPTH) if index + _DEPTH < rounds else None
                if not swap:
                    before_returning += [link.send(result, peer, Tag.COLLECT) for peer in peers]
                if arrivals is not None:
                    under_way.append(scatter(index + _DEPTH, arrivals))
                link.block_on(unfinished)
                unfinished = before_returning
            link.block_on(unfinished)

        # Posting never blocks, so it starts here, and the helper thread wakes while bytes travel.
        posted = [prepared, *map(self.prepare, range(1, min(_DEPTH, rounds)))]
        under_way = collections.deque(scatter(*numbered) for numbered in enumerate(posted))
        link.supervise(finish, probe=True)
