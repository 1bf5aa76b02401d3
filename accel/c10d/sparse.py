"""All-reduces sparse COO tensors, such as the gradients of `Embedding(sparse=True)` under DDP."""

import torch

from ..collectives import coalescing
from ..comm import dispatch
from ..comm.dispatch import Reduction
from ..ops import ReduceOp


def all_reduce_(reduction: Reduction, tensor: torch.Tensor) -> None:
    """All-reduces a sparse tensor in place, giving the same bits as a dense all-reduce would.

    The ranks first all-gather their indices. Each rank then builds a dense tensor with one row for
    every index that any rank has, and zeros in the rows that it lacks. The ranks all-reduce that.
    """
    comm, mine = reduction.comm, tensor.detach().coalesce()
    indices, values = mine.indices(), mine.values()
    dimensions, count = indices.shape

    # Find the largest number of indices on any rank. This call also checks that the ranks agree on
    # `outline`. Each rank then pads its indices to that number with -1.
    outline = f"a sparse {values.dtype} tensor, shape {tuple(mine.shape)} with {dimensions} sparse"
    (longest,) = coalescing.all_reduce(Reduction(comm, ReduceOp.MAX, True), outline, [count], [])
    gathered = indices.new_full((comm.size, int(longest.real), dimensions), -1)
    gathered[comm.rank, :count] = indices.t()
    dispatch.all_gather(comm, gathered[comm.rank], gathered)

    present = gathered.view(-1, dimensions)
    union, places = torch.cat([indices.t(), present[present[:, 0] >= 0]]).unique(
        dim=0, return_inverse=True
    )
    rows = values.new_zeros(len(union), *values.shape[1:])
    rows[places[:count]] = values
    reduction.into(rows, rows)
    result = torch.sparse_coo_tensor(
        union.t(), rows, mine.shape, check_invariants=False, is_coalesced=True
    )
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(result)
