"""accel's exceptions. A bad argument raises the built-in TypeError or ValueError instead."""

from collections.abc import Iterable


class AccelError(RuntimeError):
    """The base class of accel's errors.

    `ranks` holds the ranks that caused the error, numbered within the group. It is empty if they
    are not known.
    """

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class CollectiveMismatchError(AccelError):
    """The ranks called different collectives, or the same one with arguments that do not match.

    No tensor was written, and the group is still usable.
    """


class PeerLostError(AccelError):
    """A rank died, left the group or was interrupted. All later calls on the group raise."""


class CollectiveTimeoutError(AccelError):
    """A rank did not join a collective within the timeout. All later calls on the group raise."""


class PlatformError(AccelError):
    """A platform (a kind of device, such as CUDA) is unknown, unusable, or cannot run a call."""
