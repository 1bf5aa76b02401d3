"""The GPUs as torch sees them, for where the driver's rules cannot be worked out from outside.

Asking starts the GPU runtime. So unless this process has already started it, a child asks.
"""

import functools
import json
import os
import sys
from typing import NamedTuple

from accel.base.children import run_python
from accel.errors import PlatformError

_CHILD_SECONDS = 120
_CHILD = f"import json, {__name__} as view; print(); print(json.dumps(view._ask()))"


class Gpu(NamedTuple):
    name: str
    major: int
    minor: int
    memory: int
    uuid: str
    #: Means something on ROCm only.
    gcn_architecture: str = ""


def has_started() -> bool:
    """Once it has, a change of mask has no effect."""
    cuda = sys.modules.get("torch.cuda")
    return cuda is not None and bool(cuda.is_initialized())


def gpus() -> list[Gpu]:
    if has_started():
        return _ask()
    choices = ("_VISIBLE_DEVICES", "_DEVICE_ORDER")
    found = _ask_in_child(
        frozenset(pair for pair in os.environ.items() if pair[0].endswith(choices))
    )
    if isinstance(found, str):
        raise PlatformError(f"torch could not list the GPUs: {found}")
    return found


def current_card() -> tuple[str | None, str]:
    """The current device's PCI address, if this torch tells it, and its UUID."""
    import torch

    from accel.base import torch_internals

    found = torch_internals.gpu_properties()[torch.cuda.current_device()]
    if not hasattr(found, "pci_bus_id"):
        return None, str(found.uuid)
    return f"{found.pci_domain_id}:{found.pci_bus_id}:{found.pci_device_id}", str(found.uuid)


def _ask() -> list[Gpu]:
    from accel.base import torch_internals

    return [
        Gpu(p.name, p.major, p.minor, p.total_memory, str(p.uuid), getattr(p, "gcnArchName", ""))
        for p in torch_internals.gpu_properties()
    ]


@functools.cache
def _ask_in_child(settings: object) -> list[Gpu] | str:
    """Or why not. `settings` only keys the cache: the child inherits them."""
    output, error = run_python(_CHILD, _CHILD_SECONDS)
    if error is not None:
        return error
    answer = next(line for line in output.splitlines() if line.startswith(("[[", "[]")))
    return [Gpu(*fields) for fields in json.loads(answer)]
