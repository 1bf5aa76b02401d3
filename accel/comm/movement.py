"""The collectives that do no arithmetic. Their callers have the route's turn."""

import torch

from ..ops import Collective, ReduceOp
from ..tensors import dtypes, flat
from .reducer import Call
from .routing import Route, announce
from .signature import BARRIER, Signature


def call_for(collective: Collective, tensor: torch.Tensor, root: int = 0) -> Call:
    # The plain name: how a torch rounds does not matter here.
    kind = dtypes.PLAIN_NAMES[tensor.dtype]
    signature = Signature(ReduceOp.SUM, kind, tensor.numel(), root=root, collective=collective)
    return Call(ReduceOp.SUM, torch.uint8, tensor.nbytes, False, signature, collective=collective)


def all_gather(route: Route, tensor: torch.Tensor, out: torch.Tensor) -> None:
    flat.run(route, call_for(Collective.ALL_GATHER, tensor), tensor, out)


def broadcast(route: Route, tensor: torch.Tensor, root: int) -> None:
    """Writes nothing on the root, whose tensor may thus be any view."""
    call = call_for(Collective.BROADCAST, tensor, root)
    flat.run(route, call, tensor, tensor, writes=route.rank != root)


def barrier(route: Route) -> None:
    announce(BARRIER, route.cpu_reducers())
