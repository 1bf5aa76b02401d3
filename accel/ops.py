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
    """Every collective, and what the rest of accel needs to know about it.

    Ranks send the numbers to each other, and `csrc/channel.cpp` repeats some of them.
    """

    #: The method of `Reducer` that runs it.
    method: str
    #: Whether it combines values with a `ReduceOp`. The others only move bytes.
    reduces: bool
    #: "from" or "to" if the call names a root rank, as error messages put it.
    root: str | None

    ALL_REDUCE = 0, "all_reduce", True
    REDUCE_SCATTER = 1, "reduce_scatter", True
    ALL_GATHER = 2, "all_gather", False
    BROADCAST = 3, "broadcast", False, "from"
    REDUCE = 4, "all_reduce", True, "to"
    BARRIER = 5, "all_reduce", False
    ALL_REDUCE_RMS_NORM = 6, "all_reduce", True

    def __new__(
        cls, number: int, method: str = "", reduces: bool = False, root: str | None = None
    ) -> "Collective":
        member = int.__new__(cls, number)
        member._value_, member.method, member.reduces, member.root = number, method, reduces, root
        return member

    @property
    def label(self) -> str:
        return self.name.lower()
