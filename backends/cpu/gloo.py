"""The reducer for ranks that cannot share memory."""

import torch

from accel.reducer import Call, Reducer
from accel.signature import mismatch_error

from . import native
from .gloo_stream import Stream
from .gloo_tree import Tree
from .link import Link

_SPIN_SECONDS = 0.002


class GlooReducer(Reducer):
    """Every call begins with the tree exchange, which checks it and completes it if it is small."""

    name = "gloo"

    def __init__(
        self, link: Link, chunk_bytes: int | None, crowded: bool, instruction_set: str | None
    ) -> None:
        link.spin_seconds = 0.0 if crowded else _SPIN_SECONDS
        self._link = link
        reduce = native.reduce_with(instruction_set)
        self._tree = Tree(link, chunk_bytes, reduce)
        self._stream = Stream(link, chunk_bytes, reduce)

    def all_reduce(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        link = self._link
        with link:
            if self._tree.carries(call):
                flow = None
                if self._tree.exchange(call, source, out):
                    return
            else:
                flow = self._stream.prepare(call.op, source, out)
                if self._tree.exchange(call, None, out):
                    return flow.run()
            reports = link.gather([call.signature.pack(), flow is not None])
            self._stream.cancel(flow, [has_flow for _, has_flow in reports])
        raise mismatch_error(link.members, [signature for signature, _ in reports])

    def close(self) -> None:
        self._link.rest()
