"""The reduction operators."""

import enum


class ReduceOp(enum.Enum):
    """How `all_reduce` combines the ranks' values."""

    SUM = "sum"
    MEAN = "mean"
    MAX = "max"
    MIN = "min"

    # Enum's own hash is written in Python, and ops are looked up on every call.
    __hash__ = object.__hash__
