"""The common calls of the collectives other than all_reduce, past the general checks.

Each returns None, having done nothing, for a call that needs the general path. So does an error:
that path will meet it again, and tell the other ranks.
"""

from typing import Any

import torch

from ..base import torch_internals
from ..comm.communicator import Communicator
from ..ops import Collective, ReduceOp
from ..tensors.arguments import OP_BY_ID, PLAIN_TYPES


def all_gather(comm: Communicator, tensor: Any) -> torch.Tensor | None:
    if not _is_untracked(comm, tensor):
        return None
    return _into_new(comm, Collective.ALL_GATHER, ReduceOp.SUM, tensor, len(tensor) * comm.size)


def reduce_scatter(
    comm: Communicator, tensor: Any, op: object, exact: object
) -> torch.Tensor | None:
    known = OP_BY_ID.get(id(op))
    if not known or not (exact is None or type(exact) is bool) or not _is_untracked(comm, tensor):
        return None
    return _into_new(comm, Collective.REDUCE_SCATTER, known, tensor, len(tensor) // comm.size)


def broadcast_(comm: Communicator, tensor: Any, root: object) -> torch.Tensor | None:
    if type(tensor) not in PLAIN_TYPES or type(root) is not int or not 0 <= root < comm.size:
        return None
    run = comm.fast_path_into
    if run is None or not run(Collective.BROADCAST, ReduceOp.SUM, root, tensor, tensor):
        return None
    if comm.rank != root:
        torch_internals.bump_versions((tensor,))
    return tensor  # type: ignore[no-any-return]


def _is_untracked(comm: Communicator, tensor: Any) -> bool:
    if comm.fast_path_into is None or type(tensor) is not torch.Tensor:
        return False
    return tensor.is_cpu and not (tensor.requires_grad or tensor.is_nested) and tensor.ndim > 0


def _into_new(
    comm: Communicator, collective: Collective, op: ReduceOp, tensor: torch.Tensor, rows: int
) -> torch.Tensor | None:
    try:
        out = tensor.new_empty(rows, *tensor.shape[1:])
    except Exception:
        return None
    run = comm.fast_path_into
    return out if run is not None and run(collective, op, 0, tensor, out) else None
