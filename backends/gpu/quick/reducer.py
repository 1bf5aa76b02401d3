"""Decides which calls run on quick-reduce, and with which codec."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from accel.base import log
from accel.comm.reducer import Call, Prepared, Reducer
from accel.comm.transfers import SequenceSpec, Transfers
from accel.ops import ReduceOp
from accel.platforms import fp8
from accel.tensors import codecs, dtypes
from accel.tensors.norm import Norm

from ...generic.group_config import GroupConfig
from ..common import triton_support
from ..ipc.connection import Connection, Unavailable
from ..ipc.device import Device
from ..ipc.links import Links, why_unlinked
from ..sequence.peer_transfers import Windows
from . import norm_plan

if TYPE_CHECKING:
    from .channel import Channel


class ChannelConnection(Connection):
    """The peer-mapped buffers for quick-reduce, and the `Channel` that launches its kernels."""

    purpose = "quick-reduce"
    channel: Channel

    def _buffer_bytes(self, size: int) -> int:
        from .channel import buffer_bytes  # needs Triton

        return buffer_bytes(size, self._hardware)

    def _open(self, buffers: Sequence[int]) -> Callable[[], bool]:
        from .channel import Channel, SelfTest

        members = self._config.members
        self.channel = Channel(members.rank, buffers, self._status, self._hardware)
        return SelfTest(self.channel, members, self.device.torch_device).run


class QuickReducer(Reducer):
    """Runs all-reduces with accel's own kernels, for 2 to 8 GPUs on one host.

    The peer buffers are set up in the constructor if ACCEL_QUICK_REDUCE or ACCEL_CHECK_CALLS is on.
    Otherwise they are set up by the first call that needs them: one that names a codec, or a fused
    norm. This reducer also provides the peer-memory transfers for sequence-parallel matmuls.
    """

    name = "quick-reduce"
    fuses_nvfp4 = True

    def __init__(
        self, config: GroupConfig, open_device: Callable[[], Device], links: Links
    ) -> None:
        self._config, self._settings, self._open_device = config, config.quick_reduce, open_device
        #: Why calls that do not ask for peer memory must not use it, or None if they may.
        self._unlinked = None if self._settings.codec else why_unlinked(config, links)
        self._connection: ChannelConnection | None = None
        self._windows = Windows(config, open_device)
        self._unusable_reason: str | None = None
        self.fast_path_preparer = self._prepare
        self.leaves_plain_calls = self._settings.codec is None or self._unavailable() is not None
        if config.checks_calls:
            # Connect now. Inside a call, connecting would come before the ranks compare their
            # calls, so it would wait for a rank that made a different call instead of reporting it.
            self._connect()

    def concerns(self, call: Call) -> bool:
        return True

    def declines(self, call: Call) -> str | None:
        chosen = self._settings
        if call.codec is None and chosen.codec is None:
            unasked = f"; peer memory is not used unasked, as {self._unlinked}"
            return chosen.why_off + (unasked if self._unlinked else "")
        if call.dtype not in codecs.DTYPES:
            return f"it does not take {dtypes.PLAIN_NAMES[call.dtype]}"
        # The size limits do not apply to a deterministic call, because its fallback,
        # `OrderedReducer`, is slower at every size.
        if call.codec is None and not call.deterministic:
            nbytes = call.numel * call.dtype.itemsize
            if nbytes < chosen.min_bytes:
                return f"the tensor is below ACCEL_QUICK_REDUCE_MIN_BYTES={chosen.min_bytes}"
            if chosen.max_bytes is not None and nbytes > chosen.max_bytes:
                return f"the tensor is above ACCEL_QUICK_REDUCE_MAX_BYTES={chosen.max_bytes}"
        return self._unavailable()

    def codec_for(self, call: Call) -> str:
        """Returns the codec that the call names, or else the one that ACCEL_QUICK_REDUCE names.

        That setting applies only to a large SUM or MEAN that need not be deterministic. Any other
        call gets the lossless codec.
        """
        if call.codec is not None:
            return call.codec
        is_large = call.numel * call.dtype.itemsize >= self._settings.lossy_bytes
        may_be_lossy = call.op in (ReduceOp.SUM, ReduceOp.MEAN) and not call.deterministic
        # Complex values arrive as pairs of reals, under their own dtype's name, and stay lossless.
        may_be_lossy &= call.signature.kind == dtypes.NAMES[call.dtype]
        may_be_lossy &= not call.is_packed
        return (is_large and may_be_lossy and self._settings.codec) or codecs.LOSSLESS

    def all_reduce(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        codec = self.codec_for(call)
        self._launch(source, lambda channel: channel.all_reduce(source, out, call.op, codec))

    def fuses(self, call: Call, width: int) -> bool:
        is_large = call.numel * call.dtype.itemsize > norm_plan.MAX_BYTES
        if is_large or self._unlinked or self._unavailable():
            return False
        assert self._connection is not None
        rows, row_bytes = call.numel // width, width * call.dtype.itemsize
        return self._connection.channel.norm_plan(rows, row_bytes) is not None

    def all_reduce_rms_norm(
        self, call: Call, source: torch.Tensor, norm: Norm, out: Any, total: torch.Tensor
    ) -> None:
        def launch(channel: Channel) -> None:
            if self._writes(norm):
                return channel.norm_launch(source, norm, out, total).run()
            # This GPU does not support the float8 dtype natively, so quantise in a separate step.
            normed, plain = (
                torch.empty_like(source),
                norm._replace(scale=None, out_dtype=source.dtype),
            )
            channel.norm_launch(source, plain, normed, total).run()
            out.copy_(norm.quantize(normed))

        self._launch(source, launch)

    def prepare_norm(
        self, source: torch.Tensor, norm: Norm, out: Any, total: torch.Tensor
    ) -> Callable[..., None] | None:
        assert self._connection is not None
        if not self._writes(norm):
            return None
        launch = self._connection.channel.norm_launch(source, norm, out, total)
        return self._repeater(launch.prepare())

    def transfers(self, spec: SequenceSpec) -> Transfers | None:
        return None if self._unlinked else self._windows.transfers(spec)

    def close(self) -> None:
        self._windows.close()
        if self._connection is not None:
            self._connection.close()

    def _writes(self, norm: Norm) -> bool:
        """Returns whether the fused kernel can write the norm's `out_dtype`."""
        platform, dtype = self._config.platform, norm.out_dtype
        return dtype not in dtypes.FLOAT8 or fp8.is_native(platform, norm.weight.device, dtype)

    def _prepare(self, call: Call, source: torch.Tensor) -> Prepared | None:
        if source.nbytes >= triton_support.SMALL_TENSOR_BYTES:
            return None
        assert self._connection is not None
        self._connection.check_device(source.device)
        channel, codec = self._connection.channel, self.codec_for(call)
        into_source, into_new = (
            self._repeater(channel.prepare(source, out, call.op, codec))
            for out in (source, source.new_empty(1))
        )

        def run(data: torch.Tensor, in_place: bool) -> torch.Tensor:
            out = data if in_place else torch.empty_like(data)
            (into_source if in_place else into_new)(data, out)
            return out

        return run

    def _repeater(self, prepared: Callable[..., None]) -> Callable[..., None]:
        """Returns a function that does what `_launch` does, for a prepared launch."""
        assert self._connection is not None
        comm, in_order = self._config.comm, self._connection.device.launch_in_order

        def repeat(*tensors: torch.Tensor | None) -> None:
            comm.check_failure()
            try:
                in_order(prepared, *tensors)
            except BaseException:
                comm.break_off()
                raise

        return repeat

    def _launch(self, source: torch.Tensor, launch: Callable[[Channel], None]) -> None:
        """Calls `launch` after the previous collective on the GPU. Fails the group if it raises."""
        connection = self._connection
        assert connection is not None
        connection.check_device(source.device)
        try:
            with connection.device.after_last_call():
                launch(connection.channel)
        except BaseException:
            # This rank is now one launch behind, so its next call would be paired with its peers'
            # current one.
            self._config.comm.break_off()
            raise

    def _unavailable(self) -> str | None:
        """Connects if necessary, and returns why quick-reduce cannot be used, or None if it can.

        Call this only when quick-reduce is wanted, because rank 0 warns once about the reason.
        """
        self._connect()
        members = self._config.members
        if self._unusable_reason and members.size > 1 and members.rank == 0:
            log.warn_once(f"accel is not using quick-reduce: {self._unusable_reason}")
        return self._unusable_reason

    def _connect(self) -> None:
        """Sets up the peer buffers, unless that was already tried. All ranks call this together."""
        if self._connection or self._unusable_reason:
            return
        try:
            self._connection = ChannelConnection(self._config, self._open_device)
        except Unavailable as reason:
            self._unusable_reason = str(reason)
