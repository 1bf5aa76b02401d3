"""Tells the other ranks when this rank cannot start a collective, such as for a bad argument."""

import contextlib

import numpy as np
import torch

from ..base import c10d_internals
from ..errors import AccelError
from ..tensors import nesting
from .communicator import Communicator
from .signature import LOCAL_ERROR, announce

_CPU = torch.device("cpu")


class NotifyPeersOnError:
    """Wraps the argument checks and allocation for a collective on `data`.

    If the block raises, this makes an empty call that is marked as a local error, so the peers
    raise CollectiveMismatchError. Otherwise they would wait for this rank, and then match their
    call with its next one. If `async_op` is true and the data is on the CPU, the empty call is
    asynchronous too.

    A vendor's library sends nothing for an empty call. So on an accelerator, the peers are told
    only if ACCEL_CHECK_CALLS is set.
    """

    def __init__(self, comm: Communicator, data: object, async_op: object = False) -> None:
        self._comm, self._data, self._async_op = comm, data, async_op

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, Exception) or (device := self._where_peers_wait()) is None:
            return
        later = self._async_op is True and device == _CPU
        (self._comm.submit if later else self._comm.run)(lambda: self._notify_peers(device))

    def _notify_peers(self, device: torch.device) -> None:
        # Suppress the resulting mismatch error, because this rank's own error is more useful. If a
        # peer was lost, the next call reports that again.
        with contextlib.suppress(AccelError):
            announce(LOCAL_ERROR, self._comm.reducers(device))

    def _where_peers_wait(self) -> torch.device | None:
        """Guesses from this rank's data which device the peers' call is on. None means no guess.

        If the data has any Python numbers, the answer is the CPU, because they are reduced first.
        """
        leaves = nesting.leaves(self._data)
        if not leaves or any(isinstance(leaf, int | float | complex) for leaf in leaves):
            return _CPU
        if isinstance(leaves[0], np.ndarray | np.generic):
            return _CPU
        if isinstance(leaves[0], torch.Tensor) and not leaves[0].is_meta:
            return leaves[0].device
        group = self._comm.group
        serves_cpu = group is not None and c10d_internals.backend_of(group, "cpu") is not None
        return self._comm.accelerator or (_CPU if serves_cpu else None)
