"""Lossy codecs on the CPU. They go over gloo even within a host, where they can only cost time."""

import torch

from accel.comm import communicator
from accel.comm.reducer import Call, Reducer
from accel.comm.signature import announce
from accel.errors import AccelError

from ..generic import lossy
from .gloo.link import Link, Tag


class LossyReducer(lossy.LossyReducer):
    def __init__(self, link: Link, checker: Reducer, comm: communicator.Communicator) -> None:
        super().__init__(_Exchange(link), link.members.rank, link.members.size)
        self._link, self._checker, self._comm = link, checker, comm

    def all_reduce(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        announce(call.signature, [self._checker])
        try:
            with self._link:
                super().all_reduce(call, source, out)
        except BaseException:
            # Shared memory knows nothing of it, and would go on serving the group.
            try:
                self._link.check()
            except AccelError as error:
                self._comm.fail(error)
            raise

    def close(self) -> None:
        self._link.rest()


class _Exchange:
    def __init__(self, link: Link) -> None:
        self._link = link

    def all_to_all(self, out: torch.Tensor, rows: torch.Tensor) -> None:
        self._swap(out, rows, Tag.SCATTER)

    def all_gather(self, out: torch.Tensor, row: torch.Tensor) -> None:
        out[self._link.members.rank] = row
        self._swap(out, row.expand_as(out), Tag.COLLECT)

    def _swap(self, out: torch.Tensor, rows: torch.Tensor, tag: Tag) -> None:
        link, peers = self._link, self._link.members.peers
        receives = [link.recv(out[peer], peer, tag) for peer in peers]
        link.wait(receives + [link.send(rows[peer], peer, tag) for peer in peers])
