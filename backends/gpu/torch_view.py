"""The GPUs as torch sees them, for where the driver's rules cannot be worked out from outside.

Asking starts the GPU runtime. So unless this process has already started it, a child asks.
"""

import functools
import json
import os
import subprocess
import sys
from typing import NamedTuple

from accel import host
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
    return _ask_in_child(
        frozenset(item for item in os.environ.items() if item[0].endswith(choices))
    )


def current_device_identity() -> str:
    import torch

    from accel import torch_internals

    properties = torch_internals.gpu_properties()[torch.cuda.current_device()]
    # Some of AMD's cards have no UUID, and the partitions of a card have one address.
    parts = ("uuid", "pci_domain_id", "pci_bus_id", "pci_device_id")
    return "/".join([host.identity(), *(str(getattr(properties, part, "")) for part in parts)])


def _ask() -> list[Gpu]:
    from accel import torch_internals

    return [
        Gpu(p.name, p.major, p.minor, p.total_memory, str(p.uuid), getattr(p, "gcnArchName", ""))
        for p in torch_internals.gpu_properties()
    ]


@functools.cache
def _ask_in_child(settings: object) -> list[Gpu]:
    """`settings` only keys the cache: the child inherits them."""
    try:
        child = subprocess.run(
            [sys.executable, "-c", _CHILD],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_CHILD_SECONDS,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise PlatformError(f"torch could not list the GPUs: {error}") from error
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2] or f"exit code {child.returncode}"
        raise PlatformError(f"torch could not list the GPUs: {cause}")
    answer = next(line for line in child.stdout.splitlines() if line.startswith(("[[", "[]")))
    return [Gpu(*fields) for fields in json.loads(answer)]
