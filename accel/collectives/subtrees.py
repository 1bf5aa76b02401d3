"""Finishes a canonical sum whose subtrees lie on different ranks. See `tensors/subtrees.py`."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from ..comm import all_to_all
from ..comm.communicator import Communicator
from ..comm.dispatch import movement_call
from ..comm.general_path import perform
from ..comm.task import Plan
from ..ops import Collective
from ..tensors.float_mode import DefaultFloatMode
from ..tensors.subtrees import Subtrees, spans_of
from . import api

Add: TypeAlias = Callable[[Tensor, Tensor], Tensor]


def add_(left: Tensor, right: Tensor) -> Tensor:
    with DefaultFloatMode():
        return left.add_(right)


def even_runs(count: int, size: int) -> list[range]:
    """Deals `count` items to `size` ranks, in equal runs as far as they last."""
    share = -(-count // size)
    return [range(count)[rank * share : (rank + 1) * share] for rank in range(size)]


def total(
    comm: Communicator, runs: Sequence[range], sums: Sequence[Tensor], like: Tensor, add: Add = add_
) -> Tensor:
    """Returns, on every rank, the canonical sum of a list of which rank r has the items `runs[r]`.

    `sums` has this rank's subtrees: flat tensors in an accumulator dtype, which may be overwritten.
    `like` has their size, dtype and device.
    """
    count = sum(map(len, runs))
    spans = [spans_of(run, count) for run in runs]
    if comm.size == 1:
        return sums[0]
    if all(len(each) == 1 for each in spans) and _are_leaves([each[0] for each in spans]):
        return api.all_reduce_(sums[0], group=comm.group, deterministic=True)

    # Each rank gets one shard of every subtree, finishes the tree for it, and shares the result.
    padding, received = -like.numel() % comm.size, []
    for turn in range(max(map(len, spans))):
        mine = sums[turn] if turn < len(sums) else like.new_zeros(like.numel())
        mine = torch.cat([mine, mine.new_zeros(padding)]) if padding else mine
        received.append(swap_parts(comm, mine.view(comm.size, -1)))
    tree = Subtrees(count, add)
    for rank, theirs in enumerate(spans):
        for span, rows in zip(theirs, received, strict=False):
            tree.add(span, rows[rank])
    return api.all_gather(tree.sums[0], group=comm.group)[: like.numel()]


def _are_leaves(spans: Sequence[range]) -> bool:
    """Returns whether the tree over these subtrees is the one that an all-reduce uses."""
    return all(len(span) == len(spans[0]) for span in spans[:-1]) and len(spans[-1]) <= len(
        spans[0]
    )


def swap_parts(comm: Communicator, parts: Tensor) -> Tensor:
    """Sends row r of the contiguous matrix `parts` to rank r. Returns the rows that arrive."""
    found: Tensor = perform(_plan_swap, comm, parts, False)
    return found


def _plan_swap(comm: Communicator, parts: Tensor) -> Plan:
    out = torch.empty_like(parts)

    def job() -> Tensor:
        swap = next((r.swap_parts for r in comm.reducers(parts.device) if r.swap_parts), None)
        if swap is not None and parts.numel():
            swap(parts.view(-1).view(torch.uint8), out.view(-1).view(torch.uint8))
        else:
            signature = movement_call(Collective.ALL_TO_ALL, parts).signature
            all_to_all.run(comm, signature, parts.unbind(), out.unbind(), parts.device)
        return out

    return Plan(job, [parts], [out])
