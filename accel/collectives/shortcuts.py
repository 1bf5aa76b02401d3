"""The common calls of the collectives other than all_reduce, past the general checks.

Each returns None, having done nothing, for a call that needs the general path. So does an error:
that path will meet it again, and tell the other ranks.
"""

from typing import Any

import torch

from ..base import torch_internals
from ..comm.routing import Route
from ..ops import Collective, ReduceOp
from ..tensors.arguments import OP_BY_ID, PLAIN_TYPES


def all_gather(route: Route, tensor: Any) -> torch.Tensor | None:
    if not _is_untracked(route, tensor):
        return None
    return _into_new(route, Collective.ALL_GATHER, ReduceOp.SUM, tensor, len(tensor) * route.size)


def reduce_scatter(route: Route, tensor: Any, op: object, exact: object) -> torch.Tensor | None:
    known = OP_BY_ID.get(id(op))
    if not known or not (exact is None or type(exact) is bool) or not _is_untracked(route, tensor):
        return None
    return _into_new(route, Collective.REDUCE_SCATTER, known, tensor, len(tensor) // route.size)


def broadcast_(route: Route, tensor: Any, root: object) -> torch.Tensor | None:
    if type(tensor) not in PLAIN_TYPES or type(root) is not int or not 0 <= root < route.size:
        return None
    run = route.shortcut_into
    if run is None or not run(Collective.BROADCAST, ReduceOp.SUM, root, tensor, tensor):
        return None
    if route.rank != root:
        torch_internals.bump_versions((tensor,))
    return tensor  # type: ignore[no-any-return]


def _is_untracked(route: Route, tensor: Any) -> bool:
    if route.shortcut_into is None or type(tensor) is not torch.Tensor:
        return False
    return tensor.is_cpu and not (tensor.requires_grad or tensor.is_nested) and tensor.ndim > 0


def _into_new(
    route: Route, collective: Collective, op: ReduceOp, tensor: torch.Tensor, rows: int
) -> torch.Tensor | None:
    try:
        out = tensor.new_empty(rows, *tensor.shape[1:])
    except Exception:
        return None
    run = route.shortcut_into
    return out if run is not None and run(collective, op, 0, tensor, out) else None
