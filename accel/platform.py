"""What a vendor provides."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from .errors import PlatformError

if TYPE_CHECKING:
    from datetime import timedelta

    import torch
    from torch.distributed import ProcessGroup, Store

    from .reducer import Reducer


class Platform(abc.ABC):
    """One kind of device. Streams, events and memory stay torch's."""

    name: ClassVar[str]
    #: torch's name for the devices, as in `torch.device(device_type)`.
    device_type: ClassVar[str]
    #: The backend to give to `torch.distributed.init_process_group`.
    dist_backend: ClassVar[str]
    #: Environment variables that keep that backend's sockets on the loopback interface.
    loopback_environment: ClassVar[Mapping[str, str]] = {}

    @abc.abstractmethod
    def unusable_reason(self) -> str | None:
        """Why this platform cannot be used here, or None if it can. Starts no driver."""

    @abc.abstractmethod
    def set_device(self, index: int) -> torch.device:
        """Makes this process use the device with that index, and returns it."""

    @abc.abstractmethod
    def reducers(self, group: ProcessGroup) -> Sequence[Reducer]:
        """This platform's reducers for `group`, best first.

        All ranks call it together, once per group. They may communicate, and must return the same
        reducers. These must not keep `group` alive: its end is what closes them.
        """

    def create_backend(self, store: Store, rank: int, size: int, timeout: timedelta) -> Any:
        """A new torch.distributed backend object, for a stateless group."""
        raise PlatformError(f"platform {self.name!r} does not support stateless groups")

    def __repr__(self) -> str:
        return f"<accel platform {self.name!r}>"
