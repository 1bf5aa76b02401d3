"""Wraps the private torch.distributed APIs that tell which calls a process is in."""

import contextlib
import ctypes
import functools
import inspect
import json
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from . import c10d_internals

#: The flight recorder of the backends that run on the host.
HOST = "fr"
_GPUS = "nccl"
_RECORDERS = HOST, _GPUS, "xccl"
_RELAXED_CAPTURE = 2
_COLLECTIVE = re.compile("all_|barrier|broadcast|gather|reduce|scatter")


class Group(NamedTuple):
    """Describes a group without keeping it alive."""

    identity: int
    name: str
    #: The user's `group_desc`, or else the name.
    title: str
    ranks: list[int]
    #: Whether accel is its backend for the CPU.
    is_accels: bool
    #: The name of its backend for a device, if that has a flight recorder at work.
    library: str | None = None


class Progress(NamedTuple):
    """Says how far a group has come on a vendor's library."""

    name: str
    #: How many collectives it has entered.
    reached: int
    #: Identifies its first pending call, if it has one.
    pending: int | None = None
    #: That call's number among the collectives, or 0 if it is a batch of messages.
    number: int = 0
    #: The batch's peers, as ranks in the group.
    peers: Sequence[int] = ()


def groups() -> dict[str, Group]:
    """Returns the groups that torch tracks, by name."""
    found: dict[str, Group] = {}
    for group, name in list(distributed_c10d._world.pg_names.items()):
        is_accels = c10d_internals.cpu_backends_attribute(group, "mailbox") is not None
        if ranks := c10d_internals.global_ranks(group):
            title = _title(name, group.group_desc)
            found[name] = Group(id(group), name, title, ranks, is_accels, _library_of(group))
    return found


def _title(name: str, description: str | None) -> str:
    return {"default_pg": "world", "undefined": name}.get(description or "", description) or name


def _library_of(group: dist.ProcessGroup) -> str | None:
    if "0" in map(os.environ.get, ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")):
        return None
    names = (group._get_backend(device).name() for device in group._device_types)
    return next((name for name in names if name in _RECORDERS), None)


def progress() -> dict[tuple[str, int], tuple[int, int]]:
    """Returns the last call enqueued and the last completed, by recorder and backend id.

    It takes microseconds, and touches no device.
    """
    return {
        (recorder, int(key)): _counters(status)
        for recorder, dump in _dumps(with_entries=False)
        for key, status in dump.get("pg_status", {}).items()
    }


def _counters(status: dict[str, str]) -> tuple[int, int]:
    return int(status["last_enqueued_collective"]), int(status["last_completed_collective"])


def entries() -> list[dict[str, Any]]:
    """Returns the flight recorders' last calls, oldest first. It takes tens of milliseconds."""
    uses_gpus = any(recorder == _GPUS for recorder, _ in progress())
    with _despite_captures() if uses_gpus else contextlib.nullcontext():
        dumps = list(_dumps(with_entries=True))
    return [
        entry | {"recorder": recorder}
        for recorder, dump in dumps
        for entry in dump.get("entries", ())
    ]


@contextlib.contextmanager
def _despite_captures() -> Iterator[None]:
    """Lets this thread query events, as a dump does. That would spoil another thread's capture."""
    if torch.version.hip:
        swap = ctypes.CDLL(torch._C.__file__).hipThreadExchangeStreamCaptureMode
    else:
        # The runtime's function would create a context on this thread's default GPU.
        swap = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    mode = ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE))
    if code := swap(mode):
        raise RuntimeError(f"{swap.__name__} failed with error {code}")
    try:
        yield
    finally:
        swap(mode)


def _dumps(*, with_entries: bool) -> Iterator[tuple[str, Any]]:
    for recorder in _RECORDERS:
        if dump := getattr(torch._C._distributed_c10d, f"_dump_{recorder}_trace_json", None):
            yield recorder, json.loads(dump(with_entries, False))


def bindings_of(package: str) -> Any:
    """Returns the module with a vendor's backends, or None if the package has not loaded one."""
    return sys.modules.get(f"{package}._C._distributed_c10d")


def vendor_progress(package: str, library: str) -> list[tuple[int, int, int]]:
    """Returns (id, last call enqueued, last completed) for a vendor's backends, oldest first."""
    dump = getattr(bindings_of(package), f"_dump_{library}_trace_json", None)
    statuses = json.loads(dump(False, False))["pg_status"] if dump else {}
    return sorted((int(key), *_counters(status)) for key, status in statuses.items())


def sequence_numbers(device: str, library: str) -> Iterator[tuple[dist.ProcessGroup, str, int]]:
    """Yields each group on `library`, oldest first, its name, and how many calls it has begun."""
    for group, name in list(distributed_c10d._world.pg_names.items()):
        backend = c10d_internals.backend_of(group, device)
        if backend is not None and backend.name() == library:
            yield group, name, backend._get_sequence_number_for_group()


def groups_being_made() -> Iterator[tuple[FrameType, Group, list[int]]]:
    """Yields each group that a thread is creating, with the frame and the ranks that it needs."""
    for innermost in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(innermost):
            # torch_npu replaces that function with a copy.
            is_torchs = str(frame.f_globals.get("__name__")).startswith(("torch.", "torch_npu."))
            if not (is_torchs and frame.f_code.co_name == "_new_process_group_helper"):
                continue
            given = frame.f_locals
            name, ranks = given["group_name"], list(given["global_ranks_in_group"])
            # Without ranks it is the world, or else a second one, whose members are unknown.
            if ranks or not dist.is_initialized():
                ranks = needed = ranks or list(range(given["group_size"]))
                if given.get("split_from") and _GPUS in str(given["backend"]):
                    needed = list(range(dist.get_world_size()))  # all take part in a split
                yield frame, Group(0, name, _title(name, given["group_desc"]), ranks, False), needed


def blocking_collectives() -> Iterator[tuple[FrameType, int, str]]:
    """Yields (frame, the group's id, name) for each of torch's collectives that a thread is in.

    NCCL blocks the host while it connects, for a group's first call and again for each new
    algorithm. The flight recorder does not count such a call as enqueued.
    """
    for frame in sys._current_frames().values():
        name = frame.f_code.co_name
        if frame.f_globals is vars(distributed_c10d) and _COLLECTIVE.match(name):
            yield frame, id(frame.f_locals.get("group") or c10d_internals.default_group()), name
        elif name == "_verify_param_shape_across_processes":
            yield frame, id(frame.f_locals.get("process_group")), "DDP's first call"


def code_of(name: str) -> CodeType | None:
    """Returns the code of a function of torch.distributed, unless a program has replaced it."""
    function = inspect.unwrap(getattr(distributed_c10d, name))
    is_torchs = getattr(function, "__globals__", None) is vars(distributed_c10d)
    return function.__code__ if is_torchs else None


def address_of(store: dist.Store) -> tuple[str, int] | None:
    """Returns where the store is served, or None if it is not a TCP store."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return (store.host, store.port) if isinstance(store, dist.TCPStore) else None


def call_with_each_world(callback: Callable[[dist.Store, int, int], None]) -> None:
    """Arranges for `callback(store, rank, size)` to run before torch creates a default group."""
    create = distributed_c10d._new_process_group_helper

    @functools.wraps(create)
    def wrapper(size: int, rank: int, ranks: Any, backend: Any, *rest: Any, **named: Any) -> Any:
        if not dist.is_initialized():
            callback(rest[0] if rest else named["store"], rank, size)
        return create(size, rank, ranks, backend, *rest, **named)

    distributed_c10d._new_process_group_helper = wrapper  # type: ignore[assignment]
