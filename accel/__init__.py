"""Collectives for PyTorch: fast, reproducible, and with errors that name the rank at fault.

This module lists the public API. Each name is imported on first use, so `import accel` does not
import torch. docs/architecture.md is a map of the code.
"""

import importlib as _importlib

from . import forks as _forks  # noqa: F401 - importing it installs a fork hook
from . import hooks as _hooks

__version__ = "0.2.0"

# This stands in for typing.TYPE_CHECKING, because importing typing would double the time that
# `import accel` takes.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from .attn.calls import attention as attention
    from .attn.calls import select_attention_backend as select_attention_backend
    from .attn.choice import register_attention_backend as register_attention_backend
    from .base.network import find_available_port as find_available_port
    from .c10d.ddp import ddp_hook as ddp_hook
    from .collectives.api import all_gather as all_gather
    from .collectives.api import all_reduce as all_reduce
    from .collectives.api import all_reduce_ as all_reduce_
    from .collectives.api import barrier as barrier
    from .collectives.api import broadcast_ as broadcast_
    from .collectives.api import reduce_scatter as reduce_scatter
    from .collectives.explanation import explain as explain
    from .collectives.first import main_process_first as main_process_first
    from .collectives.graphs import graph_capture as graph_capture
    from .collectives.pairwise import all_pairwise_sum as all_pairwise_sum
    from .collectives.symmetric import symmetric_empty as symmetric_empty
    from .comm.reducer import Call as Call
    from .comm.reducer import Reducer as Reducer
    from .devices import DeviceInfo as DeviceInfo
    from .errors import AccelError as AccelError
    from .errors import CollectiveMismatchError as CollectiveMismatchError
    from .errors import CollectiveTimeoutError as CollectiveTimeoutError
    from .errors import PeerLostError as PeerLostError
    from .errors import PlatformError as PlatformError
    from .launcher import launch_info as launch_info
    from .ops import ReduceOp as ReduceOp
    from .platforms.attention import AttentionBackend as AttentionBackend
    from .platforms.platform import Platform as Platform
    from .platforms.queries import is_torch_cuda_available as is_torch_cuda_available
    from .platforms.queries import is_torch_equal_or_newer as is_torch_equal_or_newer
    from .platforms.queries import is_torch_npu_available as is_torch_npu_available
    from .platforms.queries import select_backend as select_backend
    from .platforms.registry import current_platform as current_platform
    from .platforms.registry import get_platform as get_platform
    from .platforms.registry import register_platform as register_platform
    from .problem import Problem as Problem
    from .runtime.groups import destroy_group as destroy_group
    from .runtime.groups import stateless_group as stateless_group
    from .runtime.job import init as init
    from .runtime.job import shutdown as shutdown
    from .runtime.processes import spawn as spawn
    from .tensors.numerics import pairwise_sum as pairwise_sum
del TYPE_CHECKING

# The public names, by the module from which `__getattr__` imports them. The imports above repeat
# this list for type checkers.
_EXPORTS = {
    "attn.calls": "attention select_attention_backend",
    "attn.choice": "register_attention_backend",
    "base.network": "find_available_port",
    "c10d.ddp": "ddp_hook",
    "collectives.api": "all_gather all_reduce all_reduce_ barrier broadcast_ reduce_scatter",
    "collectives.explanation": "explain",
    "collectives.first": "main_process_first",
    "collectives.graphs": "graph_capture",
    "collectives.pairwise": "all_pairwise_sum",
    "collectives.symmetric": "symmetric_empty",
    "comm.reducer": "Call Reducer",
    "devices": "DeviceInfo",
    "errors": "AccelError CollectiveMismatchError CollectiveTimeoutError PeerLostError"
    " PlatformError",
    "launcher": "launch_info",
    "ops": "ReduceOp",
    "platforms.attention": "AttentionBackend",
    "platforms.platform": "Platform",
    "platforms.queries": "is_torch_cuda_available is_torch_equal_or_newer is_torch_npu_available"
    " select_backend",
    "platforms.registry": "current_platform get_platform register_platform",
    "problem": "Problem",
    "runtime.groups": "destroy_group stateless_group",
    "runtime.job": "init shutdown",
    "runtime.processes": "spawn",
    "tensors.numerics": "pairwise_sum",
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> object:
    if name in ("fusion", "parallel"):
        return _importlib.import_module(f".{name}", __name__)
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'accel' has no attribute {name!r}")
    value = getattr(_importlib.import_module(f".{_MODULE_OF[name]}", __name__), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


_hooks.install()
