"""The reduction operators."""

import enum


class ReduceOp(enum.Enum):
    """How `all_reduce` combines the ranks' values."""

    SUM = "sum"
    MEAN = "mean"
    MAX = "max"
    MIN = "min"
