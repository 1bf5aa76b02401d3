"""The fast path of all-reduces on a device: decides once for each kind of call, then only launches.

A reducer takes part by setting `Reducer.fast_path_preparer`. That is a promise that it accepts or
declines a call by the `Call` alone, so that its answer can be kept.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from ..base import torch_internals
from ..tensors import arguments, codecs, flat
from ..tensors.traits import ALIGNMENT, Decisions
from .fast_path import call_of, plain_op
from .reducer import Call, Prepared, Reducer

if TYPE_CHECKING:
    from ..ops import ReduceOp
    from .communicator import Communicator


class PreparedCalls:
    """The calls that one group has prepared for one type of device."""

    def __init__(self, comm: Communicator, device_type: str, reducers: Sequence[Reducer]) -> None:
        self._comm, self._device_type, self._reducers = comm, device_type, reducers
        self._first = next(
            index for index, reducer in enumerate(reducers) if reducer.fast_path_preparer
        )
        self._all_reduces: Decisions[Prepared | None] = Decisions()
        #: The fused norms, which `fusion/rms_norm_dispatch.py` prepares.
        self.norms: Decisions[Any] = Decisions()

    def all_reduce(
        self, data: Any, spelling: object, exact: object, in_place: bool, codec: object = None
    ) -> torch.Tensor | None:
        """Runs a plain all-reduce, or returns None. See `Reducer.fast_path`."""
        op = plain_op(data, spelling, in_place, self._device_type)
        if exact is None:
            exact = torch.are_deterministic_algorithms_enabled()
        if op is None or type(exact) is not bool or not (codec is None or type(codec) is str):
            return None
        # Hashing an enum would run Python code.
        key = (
            id(op),
            exact,
            codec,
            data.dtype,
            data.numel(),
            data.device,
            data.data_ptr() % ALIGNMENT,
        )
        try:
            run = self._all_reduces[key]
        except KeyError:
            try:
                run = self._all_reduces.keep(key, self._prepare(data, op, exact, codec))
            except BaseException as error:
                # After Ctrl-C, the peers would pair this call with this rank's next one.
                if not isinstance(error, Exception):
                    self._comm.break_off()
                raise
        if run is None:
            return None
        if not in_place:
            return run(data, False)
        run(data.detach() if data.requires_grad else data, True)
        if in_place is True:
            torch_internals.bump_versions((data,))
        return data  # type: ignore[no-any-return]

    def _prepare(self, data: Any, op: ReduceOp, exact: bool, codec: object) -> Prepared | None:
        try:
            name = arguments.parse_codec(codec, op, exact)
            arguments.check_codec_takes(data.dtype, name)
        except (TypeError, ValueError):
            return None
        call = call_of(op, data.dtype, data.numel(), exact or name == codecs.LOSSLESS, name)
        if call is None:
            return None
        # A reducer may connect to its peers before it answers.
        with self._comm.queue.turn(can_vote=False):
            self._comm.check_usable()
            reducer = self._choose(call)
        if reducer is None or reducer.fast_path_preparer is None:
            return None
        try:
            return reducer.fast_path_preparer(call, flat.alias(data))
        except Exception:  # the general path will meet the error again, and tell the peers
            return None

    def _choose(self, call: Call) -> Reducer | None:
        # `fast_path.extend` offers a call without a codec to the earlier reducers itself.
        for reducer in self._reducers[0 if call.codec else self._first :]:
            if call.codec is None and reducer.leaves_plain_calls:
                continue
            if reducer.fast_path_preparer is None:
                return None
            if reducer.concerns(call) and reducer.declines(call) is None:
                return reducer
        return None
