"""Wraps the private torch.distributed APIs that accel uses for process groups and backends.

`torch_internals.py` does the same for the rest of torch.
"""

import contextlib
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, distributed_c10d

from ..errors import PlatformError
from . import network

# The store of each group from `assemble_group`. Older torch has no `get_group_store`.
_stores: "weakref.WeakKeyDictionary[ProcessGroup, dist.Store]" = weakref.WeakKeyDictionary()
# The groups that `name_group` has named.
_named: "weakref.WeakValueDictionary[str, ProcessGroup]" = weakref.WeakValueDictionary()
_group_numbers = itertools.count()
_c10d = torch._C._distributed_c10d
# The backends that are written in Python. C++ may keep only its own half of them.
_kept: "weakref.WeakKeyDictionary[ProcessGroup, Any]" = weakref.WeakKeyDictionary()

#: The base class of backends. `torch.distributed.Backend` is only the class of their names.
Backend: Any = _c10d.Backend
#: Whether `Backend` can be subclassed in Python, as from torch 2.14.
HAS_PYTHON_BACKENDS = hasattr(_c10d._DistributedBackendOptions, "process_group")
DEFAULT_TIMEOUT = dist.constants.default_pg_timeout

#: Returns `dist.group.WORLD`, but avoids the two Python calls that reading it costs.
default_group = functools.partial(getattr, distributed_c10d._world, "_default_pg")


def register_in_flight(tensors: Iterable[torch.Tensor], work: dist.Work) -> None:
    """Associates `work` with `tensors`, so that compiled code can wait for an eager collective.

    Does nothing outside torch's `allow_inflight_collective_as_graph_input_ctx`.
    """
    if _c10d._allow_inflight_collective_as_graph_input():
        for tensor in tensors:
            _c10d._register_work(tensor, work)


def premul_factor(op: Any) -> Any:
    """Returns the factor of a PREMUL_SUM reduce op."""
    return op.__getstate__()[1]


def groups_made() -> tuple[int, int]:
    """Returns a value that changes with each `new_group`, even on ranks outside the new group."""
    world = distributed_c10d._world
    return world.group_count, len(world.pg_map)


def is_in_world(group: ProcessGroup) -> bool:
    """Returns whether `group` is in torch.distributed's global table of live groups."""
    return group in distributed_c10d._world.pg_map


def name_group(group: ProcessGroup) -> None:
    """Names a stateless group (see `assemble_group`), so that `group_named` can find it.

    The name goes into accel's own table, because torch clears its table when the default group is
    destroyed, and a stateless group may live longer.
    """
    name = f"accel-{next(_group_numbers)}"
    group._set_group_name(name)  # type: ignore[arg-type]
    _named[name] = group


def group_named(name: str) -> ProcessGroup | None:
    """Returns the group with this name in accel's table or torch's, or None if there is none."""
    with contextlib.suppress(RuntimeError):
        return _named.get(name) or distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined, arg-type]
    return None


def global_ranks(group: ProcessGroup) -> list[int] | None:
    """Returns each member's global rank in group order, or None if torch does not track `group`."""
    ranks = distributed_c10d._world.pg_group_ranks.get(group)
    return None if ranks is None else sorted(ranks, key=ranks.__getitem__)


def backend_of(group: ProcessGroup, device_type: str) -> Any | None:
    device = torch.device(device_type)
    return group._get_backend(device) if device in group._device_types else None


def cpu_backends_attribute(group: ProcessGroup, name: str) -> Any:
    """Returns an attribute of the group's backend for the CPU, or None if there is none.

    Before torch 2.14, a backend that is written in Python is the group itself.
    """
    return getattr(group, name, None) or getattr(unwrapped(backend_of(group, "cpu")), name, None)


def group_of(backend: Any) -> ProcessGroup | None:
    """Returns the live group that has `backend`, or None if there is none."""
    for group in [*distributed_c10d._world.pg_map, *_kept]:
        if any(unwrapped(group._get_backend(device)) is backend for device in group._device_types):
            return group
    return None


def attach_flight_recorder(group: ProcessGroup) -> Any | None:
    """Makes torch's flight recorder log the group's calls, unless torch itself will (from 2.15).

    Returns the hook, which records until its `remove` is called, or else None.
    """
    if hasattr(distributed_c10d, "_maybe_attach_flight_recorder"):
        return None
    return _c10d.FlightRecorderHook.attach(group)  # type: ignore[attr-defined]


def keep_with(group: ProcessGroup, backend: Any) -> None:
    """Keeps `backend`, which is written in Python, alive for as long as `group` is."""
    _kept[group] = backend


def any_backend_of(group: ProcessGroup, device_type: str) -> Any | None:
    """Returns the group's backend for `device_type`, or else for any other device type."""
    types = [device_type, *(device.type for device in group._device_types)]
    return next(filter(None, (backend_of(group, name) for name in types)), None)


def store_of(group: ProcessGroup) -> dist.Store:
    entry = distributed_c10d._world.pg_map.get(group)
    store = entry[1] if entry else _stores.get(group)
    if store is None and hasattr(group, "get_group_store"):
        store = group.get_group_store()
    if store is None:
        raise PlatformError("this group has no store, which accel needs in order to set it up")
    return store


def timeout_of(backend: Any) -> tuple[timedelta, bool]:
    """Returns the backend's timeout, and whether that equals torch's default for the backend."""
    options = getattr(unwrapped(backend), "options", None)
    default = distributed_c10d._get_default_timeout(backend and backend.name())
    timeout = getattr(options, "_timeout", default)
    return timeout, timeout == default


def set_world_timeout(timeout: timedelta) -> None:
    world = default_group()
    for device in world._device_types:
        backend = unwrapped(world._get_backend(device))
        # The first name is public from torch 2.14, and the only one that nccl2 has.
        for name in ("set_timeout", "_set_default_timeout"):
            if hasattr(backend, name):
                getattr(backend, name)(timeout)
                break


def picks_its_own_device(name: str) -> bool:
    """Returns whether the backend `name` ignores the current device, unless given a `device_id`.

    nccl2, which is torch's "nccl" from 2.15, then derives a device from LOCAL_RANK or the rank.
    """
    if not hasattr(distributed_c10d, "_nccl2_device"):
        return False
    dist.Backend._ensure_backend_registered(name)  # type: ignore[attr-defined]
    plugin = dist.Backend._plugins.get(name.upper())
    return "nccl2" in getattr(plugin and plugin.creator_fn, "__name__", "")


def has_backend(name: str) -> bool:
    """Returns whether torch has the backend `name`, built in or from an installed package."""
    getattr(dist.Backend, "_ensure_backend_registered", str)(name)
    return name != dist.Backend.UNDEFINED and dist.is_backend_available(name)


def default_backend(device_type: str) -> str | None:
    """Returns the backend that a vendor's package has registered for `device_type`, if any."""
    # Before 2.14, torch leaves a backend out of its defaults if `devices` was a plain string.
    able = (name for name, types in dist.Backend.backend_capability.items() if device_type in types)
    names = dist.Backend.default_device_backend_map.get(device_type), *able
    return next((name for name in names if name not in (None, "fake")), None)


def unwrapped(backend: Any) -> Any:
    """Removes the wrapper that TORCH_DISTRIBUTED_DEBUG=DETAIL puts around every backend."""
    return getattr(backend, "wrapped_pg", backend)


def timeout_in(options: Any) -> timedelta:
    timeout: timedelta = options._timeout
    return timeout


def with_timeout(options: Any, timeout: timedelta) -> Any:
    options._timeout = timeout
    return options


def register_like(model: str, name: str, create: Callable[[Any, Any], Any]) -> None:
    """Registers `create` as the backend `name`, for the devices that the backend `model` serves."""
    # A group holds one backend of each type, so the default, CUSTOM, would displace HCCL's. The
    # model's own type is no good either: DDP casts a backend of type GLOO to gloo's class.
    kind = {"_backend_type": ProcessGroup.BackendType.UNDEFINED} if HAS_PYTHON_BACKENDS else {}
    devices = list(dist.Backend.backend_capability[model])
    dist.Backend.register_backend(name, create, extended_api=True, devices=devices, **kind)


@functools.cache
def name_groups_after_backends() -> None:
    """Makes a group's `name()` that of its Python backend. torch derives it from the type alone."""
    original = ProcessGroup.name

    def name(group: ProcessGroup) -> str:
        found = original(group)
        backend = backend_of(group, "cpu") if found == "undefined" else None
        return str(unwrapped(backend).name()) if hasattr(unwrapped(backend), "alias") else found

    ProcessGroup.name = ProcessGroup._get_backend_name = name  # type: ignore[assignment]


def substitute_backend(
    substitute: Callable[[dict[str, str]], str | None], rename: Callable[[ProcessGroup], None]
) -> None:
    """Lets `substitute` name another backend for each new group, given its backends by device.

    torch's tables keep the name that was asked for, and `rename` is called with such a group. This
    is for torch before 2.14, which creates its own backends without looking them up by name.
    """
    create = distributed_c10d._new_process_group_helper

    @functools.wraps(create)
    def wrapper(size: int, rank: int, ranks: Any, backend: Any, *rest: Any, **named: Any) -> Any:
        config = distributed_c10d.BackendConfig(backend)
        other = substitute(
            {device: str(name) for device, name in config.device_backend_map.items()}
        )
        group, store = create(size, rank, ranks, other or backend, *rest, **named)
        world = distributed_c10d._world
        if other and group in world.pg_map and world.pg_map[group][0] == other:
            world.pg_map[group], world.pg_backend_config[group] = (backend, store), str(config)
            rename(group)
        return group, store

    distributed_c10d._new_process_group_helper = wrapper  # type: ignore[assignment]


def create_registered_backend(
    name: str,
    store: dist.Store,
    rank: int,
    size: int,
    timeout: timedelta,
    in_world: Iterable[int] = (),
) -> Any:
    """Creates a backend that was added with `Backend.register_backend`, as torch itself would.

    `in_world` has the members' ranks in the default group, if the backend needs them.
    """
    plugin = dist.Backend._plugins.get(name.upper())
    if plugin is None:
        raise PlatformError(f"no backend {name!r} is registered with torch.distributed")
    if not plugin.extended_api:
        return plugin.creator_fn(store, rank, size, timeout)
    options = distributed_c10d._DistributedBackendOptions()  # type: ignore[attr-defined]
    options.store, options.timeout = store, timeout
    options.group_rank, options.group_size = rank, size
    options.global_ranks_in_group = list(in_world or range(size))
    options.group_id = store.compare_set("group id", "", network.unique_name()).decode()
    return plugin.creator_fn(options, None)


def create_xccl(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """Creates a backend for Intel's GPUs, with the options that torch itself would give it."""
    xccl = distributed_c10d.ProcessGroupXCCL
    options = with_timeout(xccl.Options(), timeout)
    options.global_ranks_in_group = list(range(size))
    options.group_name = store.compare_set("group id", "", network.unique_name()).decode()
    return xccl(store, rank, size, options)


def assemble_group(store: dist.Store, backends: Sequence[tuple[Any, str, str]]) -> ProcessGroup:
    """Wraps backends in a stateless group: a ProcessGroup that torch does not track globally.

    Each comes with its name and its device type. The last is the group's default.
    """
    group = ProcessGroup(store, backends[0][0].rank(), backends[0][0].size())
    for backend, name, device_type in backends:
        attach_backend(group, backend, name, device_type)
    _stores[group] = store
    keep_with(group, [backend for backend, *_ in backends])
    return group


def attach_backend(group: ProcessGroup, backend: Any, name: str, device_type: str) -> None:
    """Makes `backend` the group's default, for `device_type` and all other types it supports."""
    kind = dist.Backend.backend_type_map.get(name, ProcessGroup.BackendType.CUSTOM)
    group._set_default_backend(kind)
    for served in {device_type, *dist.Backend.backend_capability.get(name, ())}:
        group._register_backend(torch.device(served), kind, backend)


def disassemble_group(group: ProcessGroup) -> None:
    """Shuts down the accelerator's backend of a group from `assemble_group`.

    Does nothing for any other group, on a second call, or for a CPU backend, which needs no
    shutdown.
    """
    if _stores.pop(group, None) is None:
        return
    backends = map(group._get_backend, group._device_types)
    backend = next((found for found in backends if found is not backend_of(group, "cpu")), None)
    if end := getattr(backend, "_shutdown", None) or getattr(backend, "shutdown", None):
        end()


def all_reduce_options(op: Any) -> Any:
    options = distributed_c10d.AllreduceOptions()
    options.reduceOp = op
    return _on_callers_stream(options)


def all_gather(backend: Any, out: torch.Tensor, source: torch.Tensor) -> None:
    _finish(backend._allgather_base(out, source, _all_gather_options()))


@functools.cache
def _all_gather_options() -> Any:
    return _on_callers_stream(distributed_c10d.AllgatherOptions())  # type: ignore[attr-defined]


def reduce_scatter(backend: Any, out: torch.Tensor, source: torch.Tensor, op: Any) -> None:
    options = _on_callers_stream(distributed_c10d.ReduceScatterOptions())
    options.reduceOp = op
    _finish(backend._reduce_scatter_base(out, source, options))


def broadcast(backend: Any, tensor: torch.Tensor, root: int) -> None:
    options = _on_callers_stream(distributed_c10d.BroadcastOptions())
    options.rootRank = root
    _finish(backend.broadcast([tensor], options))


def all_to_all(backend: Any, out: torch.Tensor, source: torch.Tensor) -> None:
    options = _on_callers_stream(distributed_c10d.AllToAllOptions())
    _finish(backend.alltoall_base(out, source, [], [], options))


def _on_callers_stream(options: Any) -> Any:
    """Marks a collective as synchronous, so that NCCL runs it on the caller's current stream."""
    if hasattr(options, "asyncOp"):
        options.asyncOp = False
    return options


def _finish(work: dist.Work | None) -> None:
    if work is not None:
        work.wait()


class _NotifyingEntry(tuple[Any, ...]):
    """An entry in torch's table of groups that calls `on_drop` when it is garbage collected."""

    on_drop: Callable[[], None]

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit, Python may already have cleared the globals of any module.
        if not is_finalizing():
            self.on_drop()


def call_on_destroy(group: ProcessGroup, callback: Callable[[], None]) -> None:
    """Arranges for `callback` to run when `destroy_process_group` destroys `group`.

    torch has no hook for this, but it deletes the group's entry from its table of groups. So the
    entry is replaced with one that has a finaliser. A second callback for a group replaces the
    first. Does nothing for a group that torch does not track.
    """
    table = distributed_c10d._world.pg_map
    entry = table.get(group)
    if entry is None:
        return
    if not isinstance(entry, _NotifyingEntry):
        entry = table[group] = _NotifyingEntry(entry)
    entry.on_drop = callback
