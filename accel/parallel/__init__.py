"""Matmuls for sequence parallelism, which overlap their communication with their computation.

Between tensor-parallel blocks, each rank holds an equal slice of the sequence, called its part. The
leading matmul starts a block: it all-gathers the sequence, then multiplies. The trailing matmul
ends a block: it multiplies, then reduce-scatters the sequence.
"""

from .matmuls import sequence_parallel_leading_matmul, sequence_parallel_trailing_matmul

__all__ = ["sequence_parallel_leading_matmul", "sequence_parallel_trailing_matmul"]
