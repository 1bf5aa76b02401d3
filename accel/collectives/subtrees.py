"""Finishes a canonical sum whose subtrees lie on different ranks. See `tensors/subtrees.py`."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from ..comm import all_to_all, dispatch
from ..comm.communicator import Communicator
from ..comm.general_path import perform
from ..comm.task import Plan
from ..ops import Collective
from ..tensors.float_mode import add_
from ..tensors.subtrees import Subtrees, spans_of
from . import api

Add: TypeAlias = Callable[[Tensor, Tensor], Tensor]

# How much is exchanged at a time, by whether it is on the CPU, where it should stay in the cache.
_PIECE_BYTES = {True: 2 << 20, False: 64 << 20}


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
    if comm.size == 1:
        return sums[0]
    count = sum(map(len, runs))
    spans = [spans_of(run, count) for run in runs]
    if _is_all_reduce(spans):
        return api.all_reduce_(sums[0], group=comm.group, deterministic=True)

    out = sums[0] if sums else like.new_empty(like.numel())

    def job() -> Tensor:
        _finish_by_shards(comm, spans, count, sums, out, add)
        return out

    return _run(comm, Plan(job, sums[1:], [out]))


def _finish_by_shards(
    comm: Communicator,
    spans: Sequence[Sequence[range]],
    count: int,
    sums: Sequence[Tensor],
    out: Tensor,
    add: Add,
) -> None:
    """Gives each rank one shard of every subtree. It finishes that tree, and shares the result."""
    size, most = comm.size, max(map(len, spans))
    longest = -(-min(len(out), _PIECE_BYTES[out.is_cpu] // out.itemsize) // size) * size
    scratch = out.new_empty(most, longest)
    for start in range(0, len(out), longest or 1):
        piece = out[start : start + longest]
        padding = -len(piece) % size
        received = scratch[:, : len(piece) + padding].unflatten(1, (size, -1))
        for place, rows in enumerate(received):
            # A rank with fewer subtrees sends any values, which nobody adds.
            mine = sums[place][start : start + longest] if place < len(sums) else piece
            mine = torch.cat([mine, mine.new_zeros(padding)]) if padding else mine
            _swap(comm, mine.view(size, -1), rows)
        tree = Subtrees(count, add)
        for rank, theirs in enumerate(spans):
            for span, rows in zip(theirs, received, strict=False):
                tree.add(span, rows[rank])
        whole = piece.new_empty(len(piece) + padding) if padding else piece
        dispatch.all_gather(comm, tree.sums[0], whole)
        if padding:
            piece.copy_(whole[: len(piece)])


def _is_all_reduce(spans: Sequence[Sequence[range]]) -> bool:
    """Returns whether the ranks' subtrees are added in the same order as an all-reduce's inputs."""
    if any(len(each) != 1 for each in spans):
        return False
    *others, last = (len(each[0]) for each in spans)
    return len(set(others)) == 1 and last <= others[0]


def swap_parts(comm: Communicator, parts: Tensor) -> Tensor:
    """Sends row r of the contiguous matrix `parts` to rank r. Returns the rows that arrive."""
    out = torch.empty_like(parts)
    return _run(comm, Plan(lambda: _swap(comm, parts, out), [parts], [out]))


def _swap(comm: Communicator, parts: Tensor, out: Tensor) -> Tensor:
    swap = next((r.swap_parts for r in comm.reducers(parts.device) if r.swap_parts), None)
    if swap is not None and parts.numel():
        swap(parts.view(-1).view(torch.uint8), out.view(-1).view(torch.uint8))
    else:
        signature = dispatch.movement_call(Collective.ALL_TO_ALL, parts).signature
        all_to_all.run(comm, signature, parts.unbind(), out.unbind(), parts.device)
    return out


def _run(comm: Communicator, plan: Plan) -> Tensor:
    found: Tensor = perform(lambda *_: plan, comm, plan.writes[0], False)
    return found
