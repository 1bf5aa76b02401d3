"""All-reduces large tensors over gloo, as a pipelined reduce-scatter and all-gather.

The tensor is split into one contiguous shard per rank, and that rank is the shard's owner. Each
rank sends every owner its values for that owner's shard. The owner reduces them and sends the
result to all ranks. Values are sent in the tensor's own dtype, and each of n ranks sends 2(n-1)/n
of the tensor.

Each round moves one piece of every shard, and two rounds are in flight. Receives are posted well
before the matching sends. gloo then writes to the socket on the sending thread, which leaves its
network thread free to read.
"""

import collections

import torch

from accel.ops import ReduceOp

from ..gloo.helper_thread import Job
from ..gloo.link import Link, Tag, Transfer
from ..kernels.native import ReduceInto

_CHUNK_BYTES = 8 << 20
_MAX_PIECE_BYTES = 2 << 20
# How many rounds are in flight at once.
_DEPTH = 2


class Stream:
    """Holds a group's receive buffers for large all-reduces: one per peer and round in flight."""

    def __init__(self, link: Link, chunk_bytes: int | None, reduce: ReduceInto) -> None:
        self.link, self.reduce = link, reduce
        size = link.members.size
        share = min((chunk_bytes or _CHUNK_BYTES) // size, _MAX_PIECE_BYTES)
        self.piece_bytes = max(8, share // 8 * 8)
        # Pages that are never written, such as this rank's own row, use no physical memory.
        scratch = torch.empty(_DEPTH, size, self.piece_bytes, dtype=torch.uint8, device="cpu")
        self.slots = [list(slot) for slot in scratch]
        #: The receives that `prepare` posted, until the all-reduce is run or cancelled.
        self.posted: list[Transfer] = []

    def prepare(self, op: ReduceOp, source: torch.Tensor, out: torch.Tensor) -> "Flow":
        """Posts the first round's receives, and returns the all-reduce, ready to `run`.

        This is safe before the ranks have checked that their calls match, because the receive
        buffers are large enough for a piece of any call.
        """
        flow = Flow(self, op, source, out)
        self.posted = flow.arrivals[0]
        return flow

    def cancel(self) -> None:
        """Completes the receives that `prepare` posted, after the ranks' calls failed to match.

        gloo cannot cancel a receive, so every rank sends a dummy byte to each peer that posted
        them. All ranks must call this together.
        """
        link, posted, self.posted = self.link, self.posted, []
        prepared = link.gather(bool(posted))
        filler = self.slots[0][link.members.rank][:1]
        sends = [link.send(filler, to, Tag.SCATTER) for to in link.members.peers if prepared[to]]
        link.wait(sends + posted)


class Flow:
    """One large all-reduce in progress."""

    def __init__(
        self, stream: Stream, op: ReduceOp, source: torch.Tensor, out: torch.Tensor
    ) -> None:
        self._stream, self._link = stream, stream.link
        self._op, self._source, self._out = op, source, out
        members = stream.link.members
        self._me, self._peers = members.rank, members.peers
        self._shard = -(-source.numel() // members.size)
        self._step = stream.piece_bytes // source.dtype.itemsize
        self._rounds = -(-self._shard // self._step)
        #: The posted receives of each round in flight, oldest round first.
        self.arrivals = collections.deque([self._post_receives(0)])

    def run(self) -> None:
        """Runs all rounds. The caller must have checked that all ranks made the same call."""
        link, self._stream.posted = self._link, []
        opening = range(min(_DEPTH, self._rounds))
        self.arrivals.extend(self._post_receives(index) for index in opening[1:])
        scattered = collections.deque(self._scatter(index) for index in opening)
        unfinished: collections.deque[Job] = collections.deque()
        for index in range(self._rounds):
            link.wait(self.arrivals.popleft())
            result = self._reduce(index)
            upcoming = index + _DEPTH
            if upcoming < self._rounds:
                self.arrivals.append(self._post_receives(upcoming))
            answers = [link.send(result, peer, Tag.COLLECT) for peer in self._peers]
            unfinished.append(link.wait_in_background(answers + scattered.popleft()))
            if upcoming < self._rounds:
                scattered.append(self._scatter(upcoming))
            if len(unfinished) > _DEPTH:
                link.join(unfinished.popleft())
        for job in unfinished:
            link.join(job)

    def _piece(self, tensor: torch.Tensor, owner: int, index: int) -> torch.Tensor:
        """Returns the slice of `tensor` that `owner` reduces in round `index`. It may be empty."""
        shard, step = self._shard, self._step
        return tensor[owner * shard + index * step : owner * shard + min((index + 1) * step, shard)]

    def _post_receives(self, index: int) -> list[Transfer]:
        """Posts the receives for the peers' values that this rank reduces in round `index`."""
        slot = self._stream.slots[index % _DEPTH]
        nbytes = self._piece(self._source, self._me, index).nbytes
        return [self._link.recv(slot[peer], peer, Tag.SCATTER, nbytes) for peer in self._peers]

    def _scatter(self, index: int) -> list[Transfer]:
        """Sends each peer the values that it reduces in round `index`.

        Also posts a receive for each peer's result.
        """
        transfers = []
        for peer in self._peers:
            piece = self._piece(self._source, peer, index)
            # In an in-place call, the send and the receive use the same buffer. That is safe
            # because the owner replies only after it has received the whole piece.
            answer = piece if self._out is self._source else self._piece(self._out, peer, index)
            transfers.append(self._link.recv(answer, peer, Tag.COLLECT))
            transfers.append(self._link.send(piece, peer, Tag.SCATTER))
        return transfers

    def _reduce(self, index: int) -> torch.Tensor:
        """Reduces this rank's slice for round `index` into the output, and returns that slice."""
        result = self._piece(self._out, self._me, index)
        if nbytes := result.nbytes:
            parts = [row[:nbytes].view(result.dtype) for row in self._stream.slots[index % _DEPTH]]
            parts[self._me] = self._piece(self._source, self._me, index)
            self._stream.reduce(self._op, parts, result)
        return result
