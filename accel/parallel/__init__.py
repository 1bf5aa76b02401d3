"""Matmuls for sequence parallelism, which overlap their communication with their arithmetic."""

from .matmuls import sequence_parallel_leading_matmul, sequence_parallel_trailing_matmul

__all__ = ["sequence_parallel_leading_matmul", "sequence_parallel_trailing_matmul"]
