"""Large tensors over gloo: each byte crosses the network twice, in its own dtype.

The tensor is cut into one span per rank, its owner. Each rank sends a peer its values of that
peer's span; the owner reduces them and sends the result to all. The spans go a piece at a
time, and the next piece is already travelling while one is reduced.
"""

from typing import NamedTuple

import torch

from accel.ops import ReduceOp

from .link import Link, Tag, Transfer
from .native import ReduceInto

_PIECE_BYTES = 1 << 20
_MOST_CHUNK_BYTES = 8 << 20


class _Round(NamedTuple):
    #: Every rank's values of this rank's piece, and the receives that fill them.
    parts: list[torch.Tensor]
    arrivals: list[Transfer]
    result: torch.Tensor
    #: What must finish before the call returns.
    others: list[Transfer]


class Stream:
    def __init__(self, link: Link, chunk_bytes: int | None, reduce: ReduceInto) -> None:
        self._link, self._reduce = link, reduce
        size = link.members.size
        chunk_bytes = chunk_bytes or min(_PIECE_BYTES * size, _MOST_CHUNK_BYTES)
        self._piece_bytes = max(8, chunk_bytes // size // 8 * 8)
        self._scratch = torch.empty(2, size, self._piece_bytes, dtype=torch.uint8, device="cpu")

    def run(self, op: ReduceOp, source: torch.Tensor, out: torch.Tensor) -> None:
        """Blocks in gloo, so it runs under `Link.supervise`."""
        link = self._link
        me, size, peers = link.members.rank, link.members.size, link.members.peers
        span = -(-source.numel() // size)
        step = self._piece_bytes // source.dtype.itemsize
        scratch = self._scratch.view(source.dtype)

        def piece(tensor: torch.Tensor, owner: int, start: int) -> torch.Tensor:
            return tensor[owner * span + start : owner * span + min(start + step, span)]

        def begin(start: int) -> _Round:
            mine = piece(source, me, start)
            parts = list(scratch[start // step % 2, :, : mine.numel()])
            parts[me] = mine
            arrivals = [link.recv(parts[peer], peer, Tag.SCATTER) for peer in peers if mine.numel()]
            others = []
            for peer in peers:
                theirs = piece(source, peer, start)
                if theirs.numel():
                    # In place these are one buffer. The owner answers only after it has read it.
                    answer = theirs if out is source else piece(out, peer, start)
                    others.append(link.recv(answer, peer, Tag.COLLECT))
                    others.append(link.send(theirs, peer, Tag.SCATTER))
            return _Round(parts, arrivals, piece(out, me, start), others)

        upcoming = begin(0)
        unfinished: list[Transfer] = []
        for start in range(0, span, step):
            current = upcoming
            if start + step < span:
                upcoming = begin(start + step)
            link.block_on(current.arrivals)
            if current.result.numel():
                self._reduce(op, current.parts, current.result)
                current.others.extend(link.send(current.result, to, Tag.COLLECT) for to in peers)
            link.block_on(unfinished)
            unfinished = current.others
        link.block_on(unfinished)
