"""A rank that cannot make a call tells its peers."""

import contextlib

import numpy as np
import torch

from ..base import torch_internals
from ..errors import AccelError
from ..tensors import nesting
from .communicator import Communicator
from .signature import LOCAL_ERROR, announce

_CPU = torch.device("cpu")


class NotifyPeersOnError:
    """Around the work before an exchange of `data`. If that raises, sends an empty call instead.

    Otherwise the peers would wait for this rank, and then pair their call with its next one. A
    vendor's library sends nothing for an empty call, so there they are told only if calls are
    checked. For a call that is asynchronous, so is the telling.
    """

    def __init__(self, comm: Communicator, data: object, async_op: object = False) -> None:
        self._comm, self._data, self._async_op = comm, data, async_op

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, Exception) or (device := self._where_peers_wait()) is None:
            return
        later = self._async_op is True and device == _CPU
        (self._comm.submit if later else self._comm.run)(lambda: self._refuse(device))

    def _refuse(self, device: torch.device) -> None:
        # This rank's own error is the more useful one, and a lost peer is reported again.
        with contextlib.suppress(AccelError):
            announce(LOCAL_ERROR, self._comm.reducers(device))

    def _where_peers_wait(self) -> torch.device | None:
        """A guess from this rank's data. Numbers go first, and on the CPU."""
        leaves = nesting.leaves(self._data)
        if not leaves or any(isinstance(leaf, int | float | complex) for leaf in leaves):
            return _CPU
        if isinstance(leaves[0], np.ndarray | np.generic):
            return _CPU
        if isinstance(leaves[0], torch.Tensor) and not leaves[0].is_meta:
            return leaves[0].device
        group = self._comm.group
        serves_cpu = group is not None and torch_internals.backend_of(group, "cpu") is not None
        return self._comm.accelerator or (_CPU if serves_cpu else None)
