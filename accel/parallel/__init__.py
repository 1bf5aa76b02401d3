"""Building blocks for parallel training and inference.

- `micro_batches`, `clip_grad_norm_` and the two parallel linear layers give the same bits on any
  number of ranks.
- The sequence-parallel matmuls overlap their communication with their computation. Between
  tensor-parallel blocks, each rank holds an equal slice of the sequence, called its part. The
  leading matmul starts a block: it all-gathers the sequence, then multiplies. The trailing matmul
  ends a block: it multiplies, then reduce-scatters the sequence.
"""

from .accumulation import micro_batches
from .clipping import clip_grad_norm_
from .linear import column_parallel_linear, row_parallel_linear
from .matmuls import sequence_parallel_leading_matmul, sequence_parallel_trailing_matmul

__all__ = [
    "clip_grad_norm_",
    "column_parallel_linear",
    "micro_batches",
    "row_parallel_linear",
    "sequence_parallel_leading_matmul",
    "sequence_parallel_trailing_matmul",
]
