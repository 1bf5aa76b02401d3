"""Warns of what makes a result depend on the number of ranks, where that is cheap to see."""

import functools
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..base import log
from ..comm.communicator import Communicator
from ..platforms import registry

_EFFECT = "so the weights will depend on the number of ranks"
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_INSTANCE_NORMS = nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d


def describe(device: torch.device) -> dict[str, Any]:
    """Returns what this rank's arithmetic depends on, for `compare`."""
    threads = torch.get_num_threads() if device.type == "cpu" else None
    return {"numbers of threads": threads, "kinds of device": _kind_of(device)}


def compare(comm: Communicator, reports: list[dict[str, Any]]) -> None:
    for key in ("numbers of threads", "kinds of device"):
        if len({each[key] for each in reports}) > 1 and comm.rank == 0:
            listing = comm.members().summarise([repr(each[key]) for each in reports])
            log.warn_once(f"the ranks have different {key}, {_EFFECT} ({listing})")


def check_model(model: nn.Module) -> None:
    for name, module in model.named_modules():
        is_norm = isinstance(module, _BATCH_NORMS + _INSTANCE_NORMS) and module.training
        if is_norm and (module.track_running_stats or isinstance(module, nn.SyncBatchNorm)):
            effect = "so they will depend on the number of ranks"
            return log.warn_once(f"{name!r} keeps statistics of this rank's batches, {effect}")


@functools.cache
def watch_optimizers() -> None:
    """Warns if a fused optimizer steps on shards. It treats a tensor's last values differently."""

    def check(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for group in optimizer.param_groups:
            if group.get("fused") and any(hasattr(each, "to_local") for each in group["params"]):
                log.warn_once(f"a fused optimizer rounds by the shards' sizes, {_EFFECT}")

    register_optimizer_step_pre_hook(check)


@functools.cache
def _kind_of(device: torch.device) -> str:
    if device.type == "cpu":
        return torch.backends.cpu.get_cpu_capability()
    return registry.platform_of_tensors(device.type).get_device_name(device)[:100]
