"""The reducer of last resort: it asks nothing of a device but to copy bytes."""

import torch

from .. import registry, routing
from ..reducer import Call, Reducer
from .terms import Terms


class HostReducer(Reducer):
    name = "host"

    def __init__(self, terms: Terms) -> None:
        self._route = terms.route

    def concerns(self, call: Call) -> bool:
        return True

    def codec_for(self, call: Call) -> str | None:
        return call.codec if call.is_lossy else None

    def all_reduce(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        # Set up only now: most jobs never come here, and need no connections between hosts for it.
        on_cpu = self._route.reducers_of(registry.get_platform("cpu"))
        reducer, _ = routing.choose(call, on_cpu)
        if source.is_cpu:
            return reducer.all_reduce(call, source, out)
        staged = source.view(torch.uint8).cpu()
        values = staged.view(call.dtype)
        reducer.all_reduce(call, values, values)
        with torch.inference_mode():
            out.view(torch.uint8).copy_(staged)
