"""Wraps torch's private symmetric memory, which `accel bench` compares with."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch


def empty_like(values: torch.Tensor) -> torch.Tensor:
    """Allocates symmetric memory for `values` on the current GPU."""
    device = torch.device("cuda", torch.cuda.current_device())
    return _module().empty(values.numel(), dtype=values.dtype, device=device)  # type: ignore[no-any-return]


def all_reduces(tensor: torch.Tensor, group: Any) -> dict[str, Callable[[], torch.Tensor]]:
    """Shares `tensor` with `group`, and returns torch's two ways to sum it."""
    _module().rendezvous(tensor, group)
    operators, arguments = torch.ops.symm_mem, (tensor, "sum", group.group_name)
    return {
        "one-shot": functools.partial(operators.one_shot_all_reduce, *arguments),
        "two-shot": functools.partial(operators.two_shot_all_reduce_, *arguments),
    }


def _module() -> Any:
    return importlib.import_module("torch.distributed._symmetric_memory")
