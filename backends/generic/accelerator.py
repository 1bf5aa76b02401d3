"""Collectives over a vendor's library, with the meaning that they have on the CPU."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.distributed import ProcessGroup

from accel.base import torch_internals
from accel.comm.reducer import Reducer
from accel.platforms import registry
from accel.platforms.platform import Platform

from .checked import Checked
from .group_config import GroupConfig, agree
from .library import LibraryReducer
from .lossy import LibraryExchange, LossyReducer
from .through_host import HostReducer

Maker = Callable[[GroupConfig], Reducer]


def reducers(
    platform: Platform,
    group: ProcessGroup,
    before: Sequence[Maker] = (),
    after: Sequence[Maker] = (),
) -> list[Reducer]:
    """The library wherever it is right, a vendor's own reducers around it, and last the CPU's."""
    config = agree(platform, group)
    host = HostReducer(config)
    chain = [*(make(config) for make in (*before, _lossy, LibraryReducer, *after)), host]
    return [Checked(reducer, host) for reducer in chain] if config.checks_calls else chain


def _lossy(config: GroupConfig) -> Reducer:
    has_float64 = "float64" in config.platform.library_dtypes or config.platform.is_cpu()
    return LossyReducer(LibraryExchange(config), config.comm.rank, config.comm.size, has_float64)


def create_backend(platform: Platform, *arguments: Any) -> Any:
    """Creates the platform's torch.distributed backend from (store, rank, size, timeout)."""
    cpu = registry.get_platform("cpu")
    if platform.dist_backend == cpu.dist_backend:
        return cpu.create_backend(*arguments)
    return torch_internals.create_registered_backend(platform.dist_backend, *arguments)
