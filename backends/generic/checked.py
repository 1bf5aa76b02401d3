"""Implements ACCEL_CHECK_CALLS: ranks compare each call on the CPU before the device runs it."""

import torch

from accel.comm.reducer import Call, Reducer
from accel.comm.signature import LOCAL_ERROR, Place, announce
from accel.comm.transfers import SequenceSpec, Transfers
from accel.tensors.norm import Norm


class Checked(Reducer):
    """Wraps a reducer, and checks that all ranks made the same call before running it.

    The check is an empty all-reduce on `host`, the reducer that goes through the CPU. That call
    carries only the signature. Like any CPU collective, it also names a dead or absent rank.
    """

    def __init__(self, reducer: Reducer, host: Reducer) -> None:
        self.name, self.collectives = reducer.name, reducer.collectives
        self._reducer, self._host = reducer, host
        self.fuses_nvfp4, self.swap_parts = reducer.fuses_nvfp4, reducer.swap_parts

    def concerns(self, call: Call) -> bool:
        return self._reducer.concerns(call)

    def codec_for(self, call: Call) -> str | None:
        return self._reducer.codec_for(call)

    def declines(self, call: Call) -> str | None:
        return self._reducer.declines(call)

    def all_reduce(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        # This rank failed before its call, and only has to tell its peers. Nothing runs on the
        # device.
        if call.signature == LOCAL_ERROR:
            return announce(LOCAL_ERROR, [self._host])
        self._compare(call)
        self._reducer.run(call, source, out)

    reduce_scatter = all_gather = broadcast = all_reduce

    def fuses(self, call: Call, width: int) -> bool:
        return self._reducer.fuses(call, width)

    def all_reduce_rms_norm(
        self, call: Call, source: torch.Tensor, norm: Norm, out: torch.Tensor, total: torch.Tensor
    ) -> None:
        self._compare(call)
        self._reducer.all_reduce_rms_norm(call, source, norm, out, total)

    def transfers(self, spec: SequenceSpec) -> Transfers | None:
        return self._reducer.transfers(spec)

    def close(self) -> None:
        self._reducer.close()

    def _compare(self, call: Call) -> None:
        place = Place.DEVICE_DETERMINISTIC if call.deterministic else Place.DEVICE
        announce(call.signature._replace(place=place), [self._host])
