"""The collectives, and the reduction operators."""

import enum


class ReduceOp(enum.Enum):
    """How `all_reduce` combines the ranks' values."""

    SUM = "sum"
    MEAN = "mean"
    MAX = "max"
    MIN = "min"

    # Enum's own hash is written in Python, and ops are looked up on every call.
    __hash__ = object.__hash__


class Collective(enum.IntEnum):
    ALL_REDUCE = 0
    REDUCE_SCATTER = 1
    ALL_GATHER = 2
    BROADCAST = 3
    # Ranks compare these like the others. Reducers serve them as an all_reduce.
    REDUCE = 4
    BARRIER = 5
    ALL_REDUCE_RMS_NORM = 6

    @property
    def label(self) -> str:
        return self.name.lower()
