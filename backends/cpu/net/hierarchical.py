"""Collectives between hosts, such that a value crosses to each host at most once.

A tensor has one span per rank, its owner. On each other host one rank, its deputy, deals with that
owner: it adds up its host's values for the span, as far as the canonical order allows, and it
receives the span for its host. Ranks that share no memory are each a host, and their own deputy.

Spans go a piece per round. A round's messages travel while the next round is being prepared.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import torch

from accel.comm.reducer import Call

from ..gloo.link import Link, Tag, Transfer
from ..kernels.native import ReduceInto, copy_bytes
from .partials import Partials
from .placement import Placement

if TYPE_CHECKING:
    from .intra_node import IntraNodeBuffer

#: A round's messages, and what to do once they have arrived.
Round: TypeAlias = tuple[list[Transfer], Callable[[], None]]

_CHUNK_BYTES = 2 << 20
_ALIGNMENT = 16


def piece_bytes(size: int, chunk_bytes: int | None) -> int:
    """A board needs room for a piece of every span."""
    share = min(chunk_bytes or _CHUNK_BYTES, _CHUNK_BYTES) // size
    return max(_ALIGNMENT, share // _ALIGNMENT * _ALIGNMENT)


class Hierarchical:
    """Its callers are within `with link:`, and know that all ranks have made the same call."""

    def __init__(
        self,
        link: Link,
        placement: Placement,
        intra_node: IntraNodeBuffer | None,
        chunk_bytes: int | None,
        reduce: ReduceInto,
    ) -> None:
        self._link, self._placement, self._intra_node, self._reduce = (
            link,
            placement,
            intra_node,
            reduce,
        )
        me, size = link.members.rank, placement.size
        self._me, self._size, self._home = me, size, placement.host_of(me)
        self._piece_bytes = piece_bytes(size, chunk_bytes)
        #: By owner, the rank of this host that deals with it.
        self._proxies = [placement.proxy(self._home, owner) for owner in range(size)]
        #: The other hosts' ranks that this one deals with, and those that deal with it.
        self._wards = [owner for owner in link.members.peers if self._proxies[owner] == me]
        self._agents = [placement.proxy(host, me) for host in placement.hosts if me not in host]
        self._own_blocks = [block for block in placement.blocks if block[0] in self._home]
        self._senders = {
            block: placement.proxy(placement.host_of(block[0]), me)
            for block in placement.blocks
            if block[0] not in self._home
        }

    def all_reduce(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        span = -(-call.numel // self._size)
        mine = out[self._me * span : (self._me + 1) * span]
        self._reduce_spans(call, source, span, mine)
        self._share_spans(out.view(torch.uint8), span * out.itemsize)

    def reduce_scatter(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        self._reduce_spans(call, source, out.numel(), out)

    def all_gather(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        copy_bytes(out[self._me * call.numel :], source)
        self._share_spans(out, call.numel)

    def broadcast(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        """Down a binary tree of hosts, so that none sends more than two copies."""
        link, intra_node, root = self._link, self._intra_node, call.root
        carriers = [root, *(host[0] for host in self._placement.hosts if root not in host)]
        carrier = root if root in self._home else self._home[0]
        at = carriers.index(carrier)
        parents = [carriers[(at - 1) // 2]] if at and carrier == self._me else []
        children = carriers[2 * at + 1 : 2 * at + 3] if carrier == self._me else []
        step = self._size * self._piece_bytes
        sends: list[Transfer] = []

        def begin(start: int) -> Round:
            piece = out[start : start + step]

            def finish() -> None:
                link.wait(sends)
                sends[:] = [link.send(piece, child, Tag.COLLECT) for child in children]
                if intra_node is not None and carrier == self._me:
                    copy_bytes(intra_node.outbox(), piece)
                    intra_node.barrier()
                elif intra_node is not None:
                    copy_bytes(piece, intra_node.barrier()[carrier][: piece.numel()])

            return [link.recv(piece, parent, Tag.COLLECT) for parent in parents], finish

        self._pipeline(range(0, call.numel, step), begin)
        link.wait(sends)

    def _reduce_spans(self, call: Call, source: torch.Tensor, span: int, out: torch.Tensor) -> None:
        link, me, partials = self._link, self._me, Partials(call, self._reduce)
        step = self._piece_bytes // source.itemsize

        def begin(start: int) -> Round:
            pieces = self._pieces(source, span, start, step)
            terms, transfers = {}, []
            if numel := pieces[me].numel():
                for block, sender in self._senders.items():
                    terms[block] = torch.empty(numel, dtype=partials.dtype_for(block), device="cpu")
                    transfers.append(link.recv(terms[block], sender, Tag.SCATTER))
            slots = self._post(pieces, [o for o in range(self._size) if self._proxies[o] != me])

            def term(block: range, owner: int) -> torch.Tensor:
                piece = pieces[owner]
                parts = [piece if r == me else self._cell(slots[r], owner, piece) for r in block]
                if len(block) > 1:
                    return partials.join(parts)
                # Another rank's slot will have been reused by the time this is read.
                return piece if block[0] == me else copy_bytes(torch.empty_like(piece), parts[0])

            for owner in self._wards:
                if pieces[owner].numel():
                    for block in self._own_blocks:
                        transfers.append(link.send(term(block, owner), owner, Tag.SCATTER))
            if not numel:
                return transfers, lambda: None
            terms.update({block: term(block, me) for block in self._own_blocks})
            return transfers, lambda: partials.finish(terms, self._size, out[start : start + numel])

        self._pipeline(range(0, span, step), begin)

    def _share_spans(self, out: torch.Tensor, span: int) -> None:
        """`out` is bytes, and this rank's span of it is already there."""
        link, me = self._link, self._me

        def begin(start: int) -> Round:
            pieces = self._pieces(out, span, start, self._piece_bytes)
            expected = [owner for owner in self._wards if pieces[owner].numel()]
            transfers = [link.recv(pieces[owner], owner, Tag.COLLECT) for owner in expected]
            if pieces[me].numel():
                transfers += [link.send(pieces[me], agent, Tag.COLLECT) for agent in self._agents]

            def finish() -> None:
                slots = self._post(pieces, [me, *self._wards])
                for owner, proxy in enumerate(self._proxies):
                    if proxy != me:
                        copy_bytes(pieces[owner], self._cell(slots[proxy], owner, pieces[owner]))

            return transfers, finish

        self._pipeline(range(0, span, self._piece_bytes), begin)

    def _pipeline(self, starts: range, begin: Callable[[int], Round]) -> None:
        under_way: Round | None = None
        for start in (*starts, None):
            previous, under_way = under_way, None if start is None else begin(start)
            if previous is not None:
                self._link.wait(previous[0])
                previous[1]()

    def _pieces(self, tensor: torch.Tensor, span: int, start: int, step: int) -> list[torch.Tensor]:
        """By owner. The last spans may be short or empty."""
        stop = min(start + step, span)
        return [tensor[owner * span + start : owner * span + stop] for owner in range(self._size)]

    def _post(self, pieces: list[torch.Tensor], owners: Sequence[int]) -> dict[int, torch.Tensor]:
        """Shows those owners' pieces to this host's ranks, and returns what each of them shows."""
        if self._intra_node is None:
            return {}
        outbox = self._intra_node.outbox()
        for owner in owners:
            copy_bytes(outbox[owner * self._piece_bytes :], pieces[owner])
        return self._intra_node.barrier()

    def _cell(self, slot: torch.Tensor, owner: int, like: torch.Tensor) -> torch.Tensor:
        start = owner * self._piece_bytes
        return slot[start : start + like.nbytes].view(like.dtype)
