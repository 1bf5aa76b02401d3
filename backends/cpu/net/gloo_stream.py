"""Large tensors over gloo, in their own dtype and with the fewest bytes on the wire.

The tensor is cut into one span per rank, its owner. Each rank sends a peer its values of that
peer's span; the owner reduces them and sends the result to all.

Spans go a piece at a time, with two pieces under way. Receives are posted well before the matching
sends: gloo then writes on the sender's own thread, while its network thread is reading.
"""

import collections

import torch

from accel.ops import ReduceOp

from ..gloo.helper_thread import Job
from ..gloo.link import Link, Tag, Transfer
from ..kernels.native import ReduceInto

_CHUNK_BYTES = 8 << 20
_MOST_PIECE_BYTES = 2 << 20
_DEPTH = 2


class Stream:
    """A group's scratch memory: room for _DEPTH pieces from each peer."""

    def __init__(self, link: Link, chunk_bytes: int | None, reduce: ReduceInto) -> None:
        self.link, self.reduce = link, reduce
        size = link.members.size
        share = min((chunk_bytes or _CHUNK_BYTES) // size, _MOST_PIECE_BYTES)
        self.piece_bytes = max(8, share // 8 * 8)
        # Pages that are never received into, such as this rank's own row, cost nothing.
        scratch = torch.empty(_DEPTH, size, self.piece_bytes, dtype=torch.uint8, device="cpu")
        self.slots = [list(slot) for slot in scratch]
        #: The receives of a flow that has been prepared and not run.
        self.posted: list[Transfer] = []

    def prepare(self, op: ReduceOp, source: torch.Tensor, out: torch.Tensor) -> "Flow":
        """Posts the first receives. Any piece fits them, so the ranks need not agree yet."""
        flow = Flow(self, op, source, out)
        self.posted = flow.arrivals[0]
        return flow

    def cancel(self) -> None:
        """After a mismatch, all ranks fill the receives of those that had prepared."""
        link, posted, self.posted = self.link, self.posted, []
        prepared = link.gather(bool(posted))
        filler = self.slots[0][link.members.rank][:1]
        sends = [link.send(filler, to, Tag.SCATTER) for to in link.members.peers if prepared[to]]
        link.wait(sends + posted)


class Flow:
    """One call's pieces."""

    def __init__(
        self, stream: Stream, op: ReduceOp, source: torch.Tensor, out: torch.Tensor
    ) -> None:
        self._stream, self._link = stream, stream.link
        self._op, self._source, self._out = op, source, out
        members = stream.link.members
        self._me, self._peers = members.rank, members.peers
        self._span = -(-source.numel() // members.size)
        self._step = stream.piece_bytes // source.dtype.itemsize
        self._rounds = -(-self._span // self._step)
        #: The posted receives of the rounds under way, oldest first.
        self.arrivals = collections.deque([self._expect(0)])

    def run(self) -> None:
        link, self._stream.posted = self._link, []
        opening = range(min(_DEPTH, self._rounds))
        self.arrivals.extend(self._expect(index) for index in opening[1:])
        scattered = collections.deque(self._scatter(index) for index in opening)
        unfinished: collections.deque[Job] = collections.deque()
        for index in range(self._rounds):
            link.wait(self.arrivals.popleft())
            result = self._reduce(index)
            upcoming = index + _DEPTH
            if upcoming < self._rounds:
                self.arrivals.append(self._expect(upcoming))
            answers = [link.send(result, peer, Tag.COLLECT) for peer in self._peers]
            unfinished.append(link.wait_in_background(answers + scattered.popleft()))
            if upcoming < self._rounds:
                scattered.append(self._scatter(upcoming))
            if len(unfinished) > _DEPTH:
                link.join(unfinished.popleft())
        for job in unfinished:
            link.join(job)

    def _piece(self, tensor: torch.Tensor, owner: int, index: int) -> torch.Tensor:
        span, step = self._span, self._step
        return tensor[owner * span + index * step : owner * span + min((index + 1) * step, span)]

    def _expect(self, index: int) -> list[Transfer]:
        slot = self._stream.slots[index % _DEPTH]
        nbytes = self._piece(self._source, self._me, index).nbytes
        return [self._link.recv(slot[peer], peer, Tag.SCATTER, nbytes) for peer in self._peers]

    def _scatter(self, index: int) -> list[Transfer]:
        """Sends each owner its piece, and posts the receive for its answer."""
        transfers = []
        for peer in self._peers:
            piece = self._piece(self._source, peer, index)
            # In place, these are one buffer. The owner answers only after it has read all of it.
            answer = piece if self._out is self._source else self._piece(self._out, peer, index)
            transfers.append(self._link.recv(answer, peer, Tag.COLLECT))
            transfers.append(self._link.send(piece, peer, Tag.SCATTER))
        return transfers

    def _reduce(self, index: int) -> torch.Tensor:
        result = self._piece(self._out, self._me, index)
        if nbytes := result.nbytes:
            parts = [row[:nbytes].view(result.dtype) for row in self._stream.slots[index % _DEPTH]]
            parts[self._me] = self._piece(self._source, self._me, index)
            self._stream.reduce(self._op, parts, result)
        return result
