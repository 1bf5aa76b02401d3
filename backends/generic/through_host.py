"""The reducer of last resort: it asks nothing of a device but to copy bytes."""

import torch

from accel.comm.reducer import METHODS, Call, Reducer, choose

from .terms import Terms


class HostReducer(Reducer):
    name = "host"
    collectives = METHODS

    def __init__(self, terms: Terms) -> None:
        self._route = terms.route

    def concerns(self, call: Call) -> bool:
        return True

    def codec_for(self, call: Call) -> str | None:
        return call.codec if call.is_lossy else None

    def all_reduce(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        # Set up only now: most jobs never come here, and need no connections between hosts for it.
        reducer, _ = choose(call, self._route.cpu_reducers())
        if source.is_cpu:
            return reducer.run(call, source, out)
        staged = result = source.view(torch.uint8).cpu().view(call.dtype)
        if out.numel() != source.numel():
            result = staged.new_empty(out.numel())
        reducer.run(call, staged, result)
        with torch.inference_mode():
            out.view(torch.uint8).copy_(result.view(torch.uint8))

    reduce_scatter = all_gather = broadcast = all_reduce
