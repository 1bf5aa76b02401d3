"""The exceptions that accel raises for anything but a bad argument."""

from collections.abc import Iterable


class AccelError(RuntimeError):
    """The base of accel's errors. `ranks` holds the group ranks at fault, where they are known."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class CollectiveMismatchError(AccelError):
    """The ranks made different calls. No tensor was written, and the group is still usable."""


class PeerLostError(AccelError):
    """A rank died, left the group or was interrupted. The group refuses further calls."""


class CollectiveTimeoutError(AccelError):
    """A rank did not arrive in time. The group refuses further calls."""


class PlatformError(AccelError):
    """A platform is unknown or unusable, or cannot serve a call."""
