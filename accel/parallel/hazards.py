"""Warns of what makes a result depend on the number of ranks, where that is cheap to see."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..base import log
from ..base.torch_internals import version_of
from ..comm.communicator import Communicator
from ..platforms import registry

_EFFECT = "so the results will depend on the number of ranks"


def describe(device: torch.device) -> dict[str, Any]:
    """Returns what this rank's arithmetic depends on, for `compare`."""
    threads = torch.get_num_threads() if device.type == "cpu" else None
    return {"numbers of threads": threads, "kinds of device": _kind_of(device)}


def compare(comm: Communicator, reports: list[dict[str, Any]]) -> None:
    for key in ("numbers of threads", "kinds of device"):
        if len({each[key] for each in reports}) > 1 and comm.rank == 0:
            listing = comm.members().summarise([repr(each[key]) for each in reports])
            log.warn_once(f"the ranks have different {key}, {_EFFECT} ({listing})")


@contextlib.contextmanager
def watching_buffers(model: nn.Module) -> Iterator[None]:
    """Warns if the block changes a buffer, such as BatchNorm's running mean."""

    def states() -> dict[str, object]:
        return {name: (id(each), version_of(each)) for name, each in model.named_buffers()}

    before = states()
    yield
    if changed := [name for name, state in states().items() if before.get(name) != state]:
        log.warn_once(f"{changed[0]!r} changes with this rank's micro-batches, {_EFFECT}")


@functools.cache
def watch_optimizers() -> None:
    """Warns if an optimizer steps on shards with kernels that round a tensor's end differently."""

    def check(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for group in optimizer.param_groups:
            shards = [each for each in group["params"] if hasattr(each, "to_local")]
            if shards and group.get("fused"):
                log.warn_once(f"a fused optimizer rounds by the shards' sizes, {_EFFECT}")
            elif any(each.itemsize == 2 and each.is_cpu for each in shards):
                log.warn_once(f"an optimizer may round 16-bit shards by their sizes, {_EFFECT}")

    register_optimizer_step_pre_hook(check)


@functools.cache
def _kind_of(device: torch.device) -> str:
    if device.type == "cpu":
        return torch.backends.cpu.get_cpu_capability()
    return registry.platform_of_tensors(device.type).get_device_name(device)[:100]
