"""The reducer of last resort: it asks nothing of a device but to copy bytes."""

import torch

from accel.comm.reducer import METHODS, Call, Reducer, choose

from .group_config import GroupConfig


class HostReducer(Reducer):
    name = "host"
    collectives = METHODS

    def __init__(self, config: GroupConfig) -> None:
        self._comm = config.comm

    def concerns(self, call: Call) -> bool:
        return True

    def codec_for(self, call: Call) -> str | None:
        return call.codec if call.is_lossy else None

    def all_reduce(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        # Set up only now: most jobs never come here, and need no connections between hosts for it.
        reducer, _ = choose(call, self._comm.cpu_reducers())
        if source.is_cpu:
            return reducer.run(call, source, out)
        staged = result = source.view(torch.uint8).cpu().view(call.dtype)
        if out.numel() != source.numel():
            result = staged.new_empty(out.numel())
        reducer.run(call, staged, result)
        with torch.inference_mode():
            out.view(torch.uint8).copy_(result.view(torch.uint8))

    reduce_scatter = all_gather = broadcast = all_reduce
