"""One all-reduce for PyTorch: fast, the same bits everywhere, and errors that name the rank."""

import importlib as _importlib

from . import forks as _forks  # noqa: F401 - installs a hook

__version__ = "0.1.0"

# Importing typing alone would double the time that `import accel` takes.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from .attend.calls import attention as attention
    from .attend.calls import select_attention_backend as select_attention_backend
    from .attend.choice import register_attention_backend as register_attention_backend
    from .attend.interface import AttentionBackend as AttentionBackend
    from .collectives import all_gather as all_gather
    from .collectives import all_reduce as all_reduce
    from .collectives import all_reduce_ as all_reduce_
    from .collectives import barrier as barrier
    from .collectives import broadcast_ as broadcast_
    from .collectives import reduce_scatter as reduce_scatter
    from .ddp import ddp_hook as ddp_hook
    from .devices import DeviceInfo as DeviceInfo
    from .errors import AccelError as AccelError
    from .errors import CollectiveMismatchError as CollectiveMismatchError
    from .errors import CollectiveTimeoutError as CollectiveTimeoutError
    from .errors import PeerLostError as PeerLostError
    from .errors import PlatformError as PlatformError
    from .explanation import explain as explain
    from .graphs import graph_capture as graph_capture
    from .groups import destroy_group as destroy_group
    from .groups import stateless_group as stateless_group
    from .launcher import launch_info as launch_info
    from .network import find_available_port as find_available_port
    from .numerics import pairwise_sum as pairwise_sum
    from .ops import ReduceOp as ReduceOp
    from .platform import Platform as Platform
    from .problem import Problem as Problem
    from .processes import spawn as spawn
    from .queries import is_torch_cuda_available as is_torch_cuda_available
    from .queries import is_torch_equal_or_newer as is_torch_equal_or_newer
    from .queries import is_torch_npu_available as is_torch_npu_available
    from .queries import select_backend as select_backend
    from .reducer import Reducer as Reducer
    from .registry import current_platform as current_platform
    from .registry import get_platform as get_platform
    from .registry import register_platform as register_platform
    from .runtime import init as init
    from .runtime import shutdown as shutdown
del TYPE_CHECKING

# Names load on first use, so that `import accel` does not import torch.
_EXPORTS = {
    "attend.calls": ["attention", "select_attention_backend"],
    "attend.choice": ["register_attention_backend"],
    "attend.interface": ["AttentionBackend"],
    "collectives": [
        "all_gather",
        "all_reduce",
        "all_reduce_",
        "barrier",
        "broadcast_",
        "reduce_scatter",
    ],
    "ddp": ["ddp_hook"],
    "devices": ["DeviceInfo"],
    "errors": [
        "AccelError",
        "CollectiveMismatchError",
        "CollectiveTimeoutError",
        "PeerLostError",
        "PlatformError",
    ],
    "explanation": ["explain"],
    "graphs": ["graph_capture"],
    "groups": ["destroy_group", "stateless_group"],
    "launcher": ["launch_info"],
    "network": ["find_available_port"],
    "numerics": ["pairwise_sum"],
    "ops": ["ReduceOp"],
    "platform": ["Platform"],
    "problem": ["Problem"],
    "processes": ["spawn"],
    "queries": [
        "is_torch_cuda_available",
        "is_torch_equal_or_newer",
        "is_torch_npu_available",
        "select_backend",
    ],
    "reducer": ["Reducer"],
    "registry": ["current_platform", "get_platform", "register_platform"],
    "runtime": ["init", "shutdown"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}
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
