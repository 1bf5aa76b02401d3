"""The sum of sparse tensors, which DDP asks for with `Embedding(sparse=True)`."""

import torch

from ..collectives import coalescing
from ..comm import dispatch
from ..comm.dispatch import Reduction
from ..ops import ReduceOp


def all_reduce_(reduction: Reduction, tensor: torch.Tensor) -> None:
    """Reduces the rows that any rank has, which gives the bits of the dense reduction."""
    comm, mine = reduction.comm, tensor.detach().coalesce()
    indices, values = mine.indices(), mine.values()
    dimensions, count = indices.shape

    outline = f"a sparse {values.dtype} tensor, shape {tuple(mine.shape)} with {dimensions} sparse"
    (most,) = coalescing.all_reduce(Reduction(comm, ReduceOp.MAX, True), outline, [count], [])
    everyone = indices.new_full((comm.size, int(most.real), dimensions), -1)
    everyone[comm.rank, :count] = indices.t()
    dispatch.all_gather(comm, everyone[comm.rank], everyone)

    present = everyone.view(-1, dimensions)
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
