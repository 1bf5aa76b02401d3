"""ACCEL_CHECK_CALLS: the hosts compare each call before the devices begin it."""

import torch

from ..reducer import Call, Reducer
from ..routing import announce
from ..signature import REFUSAL, Place
from ..transfers import Pass, Transfers


class Checked(Reducer):
    """An empty reduction on the CPU carries the signature, and names a dead or absent rank too."""

    def __init__(self, reducer: Reducer, host: Reducer) -> None:
        self.name, self.collectives = reducer.name, reducer.collectives
        self._reducer, self._host = reducer, host

    def concerns(self, call: Call) -> bool:
        return self._reducer.concerns(call)

    def codec_for(self, call: Call) -> str | None:
        return self._reducer.codec_for(call)

    def declines(self, call: Call) -> str | None:
        return self._reducer.declines(call)

    def all_reduce(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        if call.signature == REFUSAL:
            return announce(REFUSAL, [self._host])
        place = Place.DEVICE_DETERMINISTIC if call.deterministic else Place.DEVICE
        announce(call.signature._replace(place=place), [self._host])
        self._reducer.run(call, source, out)

    reduce_scatter = all_gather = broadcast = all_reduce

    def transfers(self, of: Pass) -> Transfers | None:
        return self._reducer.transfers(of)

    def close(self) -> None:
        self._reducer.close()
