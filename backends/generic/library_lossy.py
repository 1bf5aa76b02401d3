"""Lossy codecs on a device. The vendor's library moves the encoded bytes."""

from typing import Any

import torch

from accel.base import torch_internals
from accel.comm.reducer import Call

from . import lossy
from .group_config import GroupConfig


class LossyReducer(lossy.LossyReducer):
    def __init__(self, config: GroupConfig) -> None:
        has_float64 = "float64" in config.platform.library_dtypes or config.platform.is_cpu()
        members = config.members
        super().__init__(_Exchange(config.backend), members.rank, members.size, has_float64)
        self._unusable_reason = config.unusable_reason

    def declines(self, call: Call) -> str | None:
        return self._unusable_reason


class _Exchange:
    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def all_to_all(self, out: torch.Tensor, rows: torch.Tensor) -> None:
        torch_internals.all_to_all(self._backend, out.view(-1), rows.view(-1))

    def all_gather(self, out: torch.Tensor, row: torch.Tensor) -> None:
        torch_internals.all_gather(self._backend, out.view(-1), row)
