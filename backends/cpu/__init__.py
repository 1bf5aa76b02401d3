"""The CPU platform. Importing it does not import torch."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from accel.platform import Platform

if TYPE_CHECKING:
    from datetime import timedelta

    import torch
    from torch.distributed import ProcessGroup, Store

    from accel.reducer import Reducer


class CpuPlatform(Platform):
    name = "cpu"
    device_type = "cpu"
    dist_backend = "gloo"
    loopback_environment: ClassVar[Mapping[str, str]] = {
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"
    }

    def unusable_reason(self) -> str | None:
        return None

    def set_device(self, index: int) -> torch.device:
        import torch

        return torch.device("cpu")

    def reducers(self, group: ProcessGroup) -> Sequence[Reducer]:
        from .negotiation import negotiate

        return negotiate(group)

    def create_backend(self, store: Store, rank: int, size: int, timeout: timedelta) -> Any:
        from torch.distributed import ProcessGroupGloo

        return ProcessGroupGloo(store, rank, size, timeout)
