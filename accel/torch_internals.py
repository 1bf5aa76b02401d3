"""Every use of a private torch API."""

import functools
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, distributed_c10d

Function = TypeVar("Function", bound=Callable[..., Any])
_untraced: dict[object, object] = {}

#: Takes a tuple of tensors. The public `increment_version` costs twice as much.
bump_versions = torch._C._increment_version

#: `dist.group.WORLD`, without the two Python calls behind that.
default_group = functools.partial(getattr, distributed_c10d._world, "_default_pg")


def untraced(function: Function) -> Function:
    """`function`, kept from torch.compile, without the seconds it takes to import the compiler."""
    if "torch._dynamo" not in sys.modules:
        return function
    if function not in _untraced:
        _untraced[function] = torch.compiler.disable(function)
    return cast(Function, _untraced[function])


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values live somewhere else, as DTensor's and vmap's do."""
    overrides = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return overrides or torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_in_world(group: ProcessGroup) -> bool:
    return group in distributed_c10d._world.pg_map


def global_ranks(group: ProcessGroup) -> list[int] | None:
    ranks = distributed_c10d._world.pg_group_ranks.get(group)
    return None if ranks is None else sorted(ranks, key=ranks.__getitem__)


def backend_of(group: ProcessGroup, device_type: str) -> Any | None:
    device = torch.device(device_type)
    return group._get_backend(device) if device in group._device_types else None


def timeout_of(backend: Any) -> timedelta:
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps every backend.
    options = getattr(getattr(backend, "wrapped_pg", backend), "options", None)
    return getattr(options, "_timeout", dist.default_pg_timeout)


def set_world_timeout(timeout: timedelta) -> None:
    distributed_c10d._set_pg_timeout(timeout)


def assemble_group(store: dist.Store, backend: Any, name: str, device_type: str) -> ProcessGroup:
    """A ProcessGroup around `backend` that torch's world knows nothing of."""
    kind = dist.Backend.backend_type_map.get(name, ProcessGroup.BackendType.CUSTOM)
    group = ProcessGroup(store, backend.rank(), backend.size())
    group._set_default_backend(kind)
    group._register_backend(torch.device(device_type), kind, backend)
    return group


class _WatchedEntry(tuple[Any, ...]):
    on_drop: Callable[[], None]

    def __del__(self) -> None:
        self.on_drop()


def call_on_destroy(group: ProcessGroup, callback: Callable[[], None]) -> None:
    """Runs `callback` when `destroy_process_group` removes `group` from torch's world.

    torch has no hook for that, but it drops the group's entry in its table. One callback a group.
    """
    table = distributed_c10d._world.pg_map
    entry = table.get(group)
    if entry is None:
        return
    if not isinstance(entry, _WatchedEntry):
        entry = table[group] = _WatchedEntry(entry)
    entry.on_drop = callback
