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
        with link:
            if self._tree.carries(call):
                prepared = None
                if self._tree.exchange(call, source, out):
                    return
            else:
                prepared = self._stream.prepare()
                if self._tree.exchange(call, None, out):
                    return self._stream.run(prepared, call.op, source, out)
            signatures, waiting = zip(
                *link.gather([call.signature.pack(), bool(prepared)]), strict=True
            )
            self._stream.cancel(prepared, waiting)
        raise mismatch_error(link.members, signatures)

    def close(self) -> None:
        self._link.rest()
