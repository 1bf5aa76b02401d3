"""The reducer for ranks that cannot share memory."""

import torch

from accel.reducer import Call, Reducer
from accel.signature import mismatch_error

from . import native
from .gloo_stream import Stream
from .gloo_tree import Tree
from .link import Link


class GlooReducer(Reducer):
    """Every call begins with the tree exchange, which checks it and completes it if it is small."""

    name = "gloo"

    def __init__(self, link: Link, chunk_bytes: int | None, instruction_set: str | None) -> None:
        self._link = link
        reduce = native.reduce_with(instruction_set)
        self._tree = Tree(link, chunk_bytes, reduce)
        self._stream = Stream(link, chunk_bytes, reduce)

    def all_reduce(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        link = self._link
        small = self._tree.carries(call)
        with link:
            if self._tree.exchange(call, source if small else None, out):
                if not small:
                    link.supervise(lambda: self._stream.run(call.op, source, out), probe=True)
                return
            signatures = link.gather(call.signature.pack())
        raise mismatch_error(link.members, signatures)

    def close(self) -> None:
        self._link.rest()
