"""Wraps every private torch API that accel uses.

Private names change between versions of torch. Keeping them all here leaves one place to check when
torch is upgraded.
"""

import collections
import contextlib
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, distributed_c10d
from torch.utils import _python_dispatch

from ..errors import PlatformError
from . import network

Function = TypeVar("Function", bound=Callable[..., Any])
_untraced: dict[object, object] = {}
# The store of each group from `assemble_group`. Older torch has no `get_group_store`.
_stores: "weakref.WeakKeyDictionary[ProcessGroup, dist.Store]" = weakref.WeakKeyDictionary()
# The groups that `name_group` has named.
_named: "weakref.WeakValueDictionary[str, ProcessGroup]" = weakref.WeakValueDictionary()
_group_numbers = itertools.count()

#: Tells autograd that a tuple of tensors was modified in place, by incrementing their version
#: counters. The public `increment_version` takes twice as long.
bump_versions = torch._C._increment_version

#: Returns `dist.group.WORLD`, but avoids the two Python calls that reading it costs.
default_group = functools.partial(getattr, distributed_c10d._world, "_default_pg")


def untraced(function: Function) -> Function:
    """Returns a version of `function` that torch.compile runs eagerly instead of tracing.

    `torch.compiler.disable` imports the compiler, which takes seconds. If the compiler is not
    loaded, nothing can be tracing, and this returns `function` itself. So use it at each call, not
    as a decorator.
    """
    if "torch._dynamo" not in sys.modules:
        return function
    if function not in _untraced:
        _untraced[function] = torch.compiler.disable(function)
    return cast(Function, _untraced[function])


def constant_to_compiler(function: Function) -> Function:
    """Works like `torch.compiler.assume_constant_result`, but does not import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_traced(function: Function) -> Function:
    """Decorates a function or method so that torch.compile never traces it. See `untraced`."""

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        return untraced(function)(*arguments, **options)

    return cast(Function, call)


def hidden_from_checkpointing(function: Function) -> Function:
    """Decorates `function` so that selective activation checkpointing does not see its operators.

    When checkpointing recomputes, it may return an operator's saved result instead of running the
    operator. A tensor passed as `out=` would then not be written.
    """

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        modes = _python_dispatch._get_current_dispatch_mode_stack()
        if not any(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes):
            return function(*arguments)
        with _python_dispatch._disable_current_modes():
            return function(*arguments)

    return cast(Function, call)


def register_in_flight(tensors: Iterable[torch.Tensor], work: dist.Work) -> None:
    """Associates `work` with `tensors`, so that compiled code can wait for an eager collective.

    Does nothing outside torch's `allow_inflight_collective_as_graph_input_ctx`.
    """
    c10d = torch._C._distributed_c10d
    if c10d._allow_inflight_collective_as_graph_input():
        for tensor in tensors:
            c10d._register_work(tensor, work)


def keep_in_order(operator: Any) -> None:
    """Tells torch.compile to neither drop nor reorder the calls of a custom operator."""
    from torch._higher_order_ops import effects
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    overload, effect = operator._opoverload, effects._EffectType.ORDERED
    effects._register_effectful_op(overload, effect)
    torch.fx.node.has_side_effect(torch.ops.prims._sink_tokens.default)  # torch 2.9 omits this

    # Inductor records the dependency on the previous ordered call under a buffer's name, but looks
    # it up under an operation's name. This lowering records it under the operation's name too.
    def lower(*arguments: Any, **options: Any) -> Any:
        first, previous = len(V.graph.operations), V.graph.effectful_ops.get(effect)
        result = lowering.fallback_handler(overload, False)(*arguments, **options)
        if previous is not None and hasattr(V.graph, "additional_star_deps"):
            for made in V.graph.operations[first:]:
                V.graph.additional_star_deps[made.get_operation_name()].add(previous.get_name())
        return result

    lowering.register_lowering(overload, type_promotion_kind=None)(lower)


def is_tracing_checkpoint() -> bool:
    """Returns whether torch.compile is tracing code inside `torch.utils.checkpoint`.

    Call this only from a function that the compiler executes while it traces, such as one marked
    with `assume_constant_result`.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslator

    enclosing = InstructionTranslator.current_tx().output.current_tracer.source_fn_stack
    return any("checkpoint" in str(name) for name, _ in enclosing)


def graph_pass_type() -> Any:
    """Returns the base class that a custom pass needs for Inductor to cache its graphs."""
    from torch._inductor.custom_graph_pass import CustomGraphPass

    return CustomGraphPass


def inductor_counters() -> "collections.Counter[str]":
    from torch._dynamo.utils import counters

    return counters["inductor"]


def inductor_settings(mode: str | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Converts torch.compile's `mode` and `options` to Inductor settings, validating them."""
    return dict(torch._TorchCompileInductorWrapper(mode, options, None).config)


def inductor_setting(name: str) -> Any:
    from torch._inductor import config

    return getattr(config, name)


def compile_with_inductor(module: Any, inputs: Any, settings: dict[str, Any]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    return cast(Callable[..., Any], compile_fx(module, inputs, config_patches=settings))


def is_compiling_for_inference() -> bool:
    """Returns whether the graph being compiled is for inference, so that it has no backward."""
    from torch._functorch._aot_autograd.logging_utils import get_aot_graph_name

    return "inference" in get_aot_graph_name()


def fake_mode_of(stand_in: Any) -> contextlib.AbstractContextManager[object]:
    """Returns the FakeTensorMode of the fake tensor `stand_in`, for making more fake tensors."""
    return cast(contextlib.AbstractContextManager[object], stand_in.fake_mode)


def with_effects() -> Any:
    """Returns the operator that wraps each call with ordered side effects in a graph.

    `with_effects(token, operator, *arguments)` returns a new token followed by the operator's
    results. Passing each token to the next call keeps the calls in order.
    """
    return torch.ops.higher_order.with_effects


def make_token() -> Any:
    """Returns the operator that creates a first token for `with_effects`."""
    return torch.ops.prims._make_token.default


def functional_all_reduce() -> tuple[Any, Any]:
    """Returns torch's functional all-reduce operator, and the operator that waits for it."""
    operators = torch.ops._c10d_functional
    return operators.all_reduce.default, operators.wait_tensor.default


def attention_kernel(name: str) -> Any:
    """Returns one of the operators that implement `scaled_dot_product_attention`.

    accel calls them directly, because torch's switches for choosing a kernel affect all threads.
    """
    return getattr(torch.ops.aten, f"_scaled_dot_product_{name}").default


def named_arguments(node: Any) -> dict[str, Any]:
    """Returns the arguments of a graph node's operator call by name, with defaults filled in."""
    defaults = {formal.name: formal.default_value for formal in node.target._schema.arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def is_collective(node: Any) -> bool:
    """Returns whether a graph node starts one of torch's collectives. A wait does not count."""
    is_c10d = "c10d" in getattr(node.target, "namespace", "")
    return is_c10d and node.target is not functional_all_reduce()[1]


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Returns whether `tensor` only wraps other tensors, as a DTensor or a vmap argument does."""
    overrides = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return overrides or torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def wait_and_unwrap(tensor: torch.Tensor) -> torch.Tensor:
    """Waits for and unwraps a functional collective's result. Returns other tensors unchanged."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    is_pending = module is not None and isinstance(tensor, module.AsyncCollectiveTensor)
    return tensor.wait() if is_pending else tensor  # type: ignore[attr-defined]


def premul_factor(op: Any) -> Any:
    """Returns the factor of a PREMUL_SUM reduce op."""
    return op.__getstate__()[1]


def is_in_bad_fork(device_type: str) -> bool:
    """Returns whether the device is unusable because its driver was started before a fork."""
    return bool(getattr(getattr(torch, device_type, None), "_is_in_bad_fork", bool)())


def groups_made() -> tuple[int, int]:
    """Returns a value that changes with each `new_group`, even on ranks outside the new group."""
    world = distributed_c10d._world
    return world.group_count, len(world.pg_map)


def gpu_properties() -> list[Any]:
    """Starts the GPU runtime, and returns the properties of each GPU that it sees.

    The count comes from the runtime. `torch.cuda.device_count()` may instead follow a
    CUDA_VISIBLE_DEVICES that was set after the runtime started.
    """
    if not torch.cuda.is_initialized() and not torch.cuda.is_available():
        return []
    torch.cuda.init()
    count = torch._C._cuda_getDeviceCount()
    return [torch.cuda._get_device_properties(index) for index in range(count)]  # type: ignore[attr-defined]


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
    options = getattr(_unwrapped(backend), "options", None)
    default = distributed_c10d._get_default_timeout(backend and backend.name())
    timeout = getattr(options, "_timeout", default)
    return timeout, timeout == default


def set_world_timeout(timeout: timedelta) -> None:
    world = default_group()
    for device in world._device_types:
        backend = _unwrapped(world._get_backend(device))
        if hasattr(backend, "_set_default_timeout"):
            backend._set_default_timeout(timeout)


def _unwrapped(backend: Any) -> Any:
    """Removes the wrapper that TORCH_DISTRIBUTED_DEBUG=DETAIL puts around every backend."""
    return getattr(backend, "wrapped_pg", backend)


def with_timeout(options: Any, timeout: timedelta) -> Any:
    options._timeout = timeout
    return options


def create_registered_backend(
    name: str, store: dist.Store, rank: int, size: int, timeout: timedelta
) -> Any:
    """Creates a backend that was added with `Backend.register_backend`, as torch itself would."""
    plugin = dist.Backend._plugins.get(name.upper())
    if plugin is None:
        raise PlatformError(f"no backend {name!r} is registered with torch.distributed")
    if not plugin.extended_api:
        return plugin.creator_fn(store, rank, size, timeout)
    options = distributed_c10d._DistributedBackendOptions()  # type: ignore[attr-defined]
    options.store, options.timeout = store, timeout
    options.group_rank, options.group_size = rank, size
    options.global_ranks_in_group = list(range(size))
    options.group_id = store.compare_set("group id", "", network.unique_name()).decode()
    return plugin.creator_fn(options, None)


def assemble_group(store: dist.Store, backend: Any, name: str, device_type: str) -> ProcessGroup:
    """Wraps `backend` in a stateless group: a ProcessGroup that torch does not track globally."""
    group = ProcessGroup(store, backend.rank(), backend.size())
    attach_backend(group, backend, name, device_type)
    _stores[group] = store
    return group


def attach_backend(group: ProcessGroup, backend: Any, name: str, device_type: str) -> None:
    """Makes `backend` the group's default, for `device_type` and all other types it supports."""
    kind = dist.Backend.backend_type_map.get(name, ProcessGroup.BackendType.CUSTOM)
    group._set_default_backend(kind)
    for served in {device_type, *dist.Backend.backend_capability.get(name, ())}:
        group._register_backend(torch.device(served), kind, backend)


def disassemble_group(group: ProcessGroup) -> None:
    """Shuts down the backend of a group from `assemble_group`.

    Does nothing for any other group, on a second call, or for a CPU backend, which needs no
    shutdown.
    """
    if _stores.pop(group, None) is not None and backend_of(group, "cpu") is None:
        backend = any_backend_of(group, "cpu")
        end = getattr(backend, "_shutdown", None) or getattr(backend, "shutdown", None)
        if end is not None:
            end()


def all_reduce_options(op: Any) -> Any:
    options = distributed_c10d.AllreduceOptions()
    options.reduceOp = op
    return _on_callers_stream(options)


def all_gather(backend: Any, out: torch.Tensor, source: torch.Tensor) -> None:
    options = _on_callers_stream(distributed_c10d.AllgatherOptions())  # type: ignore[attr-defined]
    _finish(backend._allgather_base(out, source, options))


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

    def __del__(self) -> None:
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
