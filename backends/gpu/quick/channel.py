"""Lays out quick-reduce's buffers, and chooses the kernel and the grid for each call.

Every rank's buffer has three sections: for the one-shot kernel, the two-shot kernel and the fused
norm kernel. A section has one region per Triton program. A region holds the program's counters and
flags, followed by fixed-size slots that each hold one rank's data. The layout does not
depend on a call's size, dtype or codec.

This module needs only the buffers' addresses. Allocating and mapping them is left to the caller.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from accel.comm.members import Members
from accel.ops import ReduceOp
from accel.tensors import codecs, dtypes, numerics
from accel.tensors.norm import Norm, Normed, Weighting

from ..common.chips import pdl_settings
from ..common.triton_support import Launch
from ..ipc.hardware import THREADS, Hardware, launch_settings, warp_size
from ..ipc.status_words import StatusWords
from . import device_ll, device_norm, one_shot, two_shot
from .norm_plan import MAX_WORDS, NormPlan, norm_plan

#: Lossless calls of up to this many bytes use the one-shot kernel. All others use two-shot.
ONE_SHOT_BYTES = 64 << 10

# How many programs of the fused norm kernel are resident on one SM at a time.
_NORM_RESIDENT = 16
_MAX_NORM_PROGRAMS = 1024
_NORM_SLOT_BYTES = 8 * MAX_WORDS
_REGISTERS_PER_PROCESSOR = 64 << 10
_MAX_PROCESSORS = 160
# The largest `resident` that `_plan` returns. The two-shot section is sized for it.
_MAX_RESIDENT = 8
_SLOT_BYTES = 16 << 10
# The most values in one launch, because the kernels use 32-bit indices.
_LONGEST_LAUNCH = 1 << 30
# Triton vectorises loads only if the number of values is a multiple of this.
_VECTOR = 16
# The self-test's tensor sizes for the one-shot and the two-shot kernel. Each runs several times
# with different data, to detect reads of stale data from an earlier call.
_SELF_TEST_NUMELS = (1000, 1 << 18) * 3


class _Plan(NamedTuple):
    """The tuning parameters of one two-shot launch."""

    #: How many values a program handles at a time.
    tile: int
    #: The most tiles that each rank reduces in one round of one program.
    tiles: int
    #: How many programs are resident on one SM at a time.
    resident: int


def _plan(size: int, bits: int, itemsize: int) -> _Plan:
    """Returns the two-shot parameters for `size` ranks. `bits` is 0 for a lossless call.

    The values come from measurements. Longer rounds synchronise less often, which helps until the
    slots in use outgrow the L2 cache.
    """
    if size == 2:
        tiles = {0: 4, 8: 2 * itemsize}.get(bits, 8)
        return _Plan(4096 // itemsize, tiles, 8)
    if bits:
        tiles = 4 if size <= 4 else 3 if bits == 8 else 5 if itemsize == 2 else 4
        return _Plan(1024, tiles, 5 if itemsize == 2 else 4)
    return _Plan(1024, (8 if size < 5 else 4) // itemsize, 4)


def buffer_bytes(size: int, hardware: Hardware) -> int:
    """Returns the size of each rank's buffer in a group of `size` ranks."""
    region: int = device_ll.CONTROL_BYTES.value + 2 * size * _NORM_SLOT_BYTES
    return _norm_offset(size, hardware) + region * _norm_programs(hardware)


def _norm_offset(size: int, hardware: Hardware) -> int:
    """Returns where the fused norm's section starts: after the one-shot and two-shot sections."""
    region: int = two_shot.CONTROL_BYTES.value + (size + 1) * _SLOT_BYTES
    return _one_shot_region_bytes(size) + region * _programs(hardware, _MAX_RESIDENT)


def _norm_programs(hardware: Hardware) -> int:
    return min(_programs(hardware, _NORM_RESIDENT), _MAX_NORM_PROGRAMS)


def _one_shot_region_bytes(size: int) -> int:
    region: int = device_ll.CONTROL_BYTES.value + 2 * size * 8 * THREADS
    return region * _ceiling(ONE_SHOT_BYTES, 4 * THREADS)


def _programs(hardware: Hardware, resident: int) -> int:
    """Returns how many programs a rank may run at once, with `resident` of them on each SM."""
    return max(1, int(min(hardware.processors, _MAX_PROCESSORS) * resident))


def _ceiling(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _registers(target: str, threads: int) -> dict[str, int]:
    """Returns the register limit that lets `threads` threads fit on one SM (NVIDIA only)."""
    return {"maxnreg": _REGISTERS_PER_PROCESSOR // threads // 8 * 8} if target == "cuda" else {}


class Channel:
    """Launches quick-reduce's kernels for one rank.

    `buffers` lists the address of every rank's buffer, in rank order. Each buffer must have
    `buffer_bytes()` bytes and start out zeroed. The kernels keep all their state in the buffers, so
    a captured CUDA graph replays correctly.
    """

    def __init__(
        self, rank: int, buffers: Sequence[int], status: StatusWords, hardware: Hardware
    ) -> None:
        self._rank, self._size, self._status, self._hardware = rank, len(buffers), status, hardware
        # The kernels expect this rank's buffer first, then those of rank + 1, rank + 2, ...
        self._small_buffers = (*buffers[rank:], *buffers[:rank])
        offset = _one_shot_region_bytes(self._size)
        self._large_buffers = tuple(address + offset for address in self._small_buffers)
        offset = _norm_offset(self._size, hardware)
        self._norm_buffers = tuple(address + offset for address in self._small_buffers)

    def all_reduce(self, source: torch.Tensor, out: torch.Tensor, op: ReduceOp, codec: str) -> None:
        for launch in self.launches(source, out, op, codec):
            launch.run()

    def prepare(
        self, source: torch.Tensor, like_out: torch.Tensor, op: ReduceOp, codec: str
    ) -> Callable[[torch.Tensor, torch.Tensor], None]:
        """Returns a faster `all_reduce`, for contiguous tensors that are aligned as these are."""
        pieces = self.pieces(source)
        launches = [self.launch(source[piece], like_out, op, codec).prepare() for piece in pieces]

        def in_pieces(data: torch.Tensor, out: torch.Tensor) -> None:
            for piece, launch in zip(pieces, launches, strict=True):
                launch(data.view(-1)[piece], out.view(-1)[piece])

        return launches[0] if len(launches) == 1 else in_pieces

    def norm_plan(self, rows: int, row_bytes: int) -> NormPlan | None:
        """Returns how to run the fused norm kernel on this shape, or None if it does not fit."""
        lanes, programs = warp_size(self._hardware.target), _norm_programs(self._hardware)
        return norm_plan(self._size, rows, row_bytes, lanes, programs)

    def norm_launch(
        self, source: torch.Tensor, norm: Norm, out: Normed, total: torch.Tensor
    ) -> Launch:
        """Returns the launch of the fused all-reduce and RMSNorm kernel.

        The kernel writes the normalised result to `out`, and the sum plus the residual to `total`.
        Call this only for a shape for which `norm_plan` returns a plan.
        """
        target, _, supports_pdl = self._hardware
        rows, row_bytes = source.numel() // norm.width, norm.weight.nbytes
        plan = self.norm_plan(rows, row_bytes)
        assert plan is not None
        outs = out if isinstance(out, tuple) else (out, None)
        tensors = source, norm.residual, norm.weight, norm.scale, *outs, total
        ends = row_bytes, *(tensor.data_ptr() for tensor in tensors if tensor is not None)
        settings = launch_settings(target, warp_size(target)) | {
            "WIDTH": norm.width,
            "ROUNDS_FIRST": norm.weighting == Weighting.ROUNDS_FIRST,
            "ADDS_ONE": norm.weighting == Weighting.ADDS_ONE,
            "FP8_MAX": torch.finfo(norm.out_dtype).max if norm.out_dtype in dtypes.FLOAT8 else 0.0,
            "PARTS": plan.parts,
            "BLOCKS": plan.blocks,
            "WORDS": plan.words,
            "PEEKS": plan.peeks,
            "ALIGNED": not any(end % 4 for end in ends),
            "SLOT": _NORM_SLOT_BYTES,
        }
        settings |= _registers(target, warp_size(target) * _NORM_RESIDENT)
        settings |= pdl_settings(supports_pdl)
        arguments = *tensors, float(norm.eps), self._norm_buffers, self._status.address, self._rank
        return Launch(device_norm.add_rms_norm, rows * plan.parts, arguments, settings)

    def launches(
        self, source: torch.Tensor, out: torch.Tensor, op: ReduceOp, codec: str
    ) -> Iterator[Launch]:
        """Yields the launches that all-reduce the flat tensor `source` into `out`."""
        for piece in self.pieces(source):
            yield self.launch(source[piece], out[piece], op, codec)

    def pieces(self, source: torch.Tensor) -> list[slice]:
        """Returns the part of `source` that each launch reduces.

        One launch is usually enough. The tensor is split if it is too long for 32-bit indices. A
        large tensor is also split if its length is not a multiple of 16, so that most of it can use
        vectorised loads. Splits fall on multiples of `size * codecs.STRIPE` values, so they do not
        change a lossy codec's result.
        """
        count, cycle = source.numel(), self._size * codecs.STRIPE
        borders = [0, count]
        if count > _LONGEST_LAUNCH or (count % _VECTOR and source.nbytes > ONE_SHOT_BYTES):
            longest = _LONGEST_LAUNCH // cycle * cycle
            borders = [*range(0, count // cycle * cycle, longest), count // cycle * cycle, count]
        return [slice(start, end) for start, end in itertools.pairwise(borders) if end > start]

    def launch(self, source: torch.Tensor, out: torch.Tensor, op: ReduceOp, codec: str) -> Launch:
        target, count, bits = self._hardware.target, source.numel(), codecs.BITS.get(codec, 0)
        settings = launch_settings(target) | {"EXTREMUM": op is ReduceOp.MAX or op is ReduceOp.MIN}
        if not bits and source.nbytes <= ONE_SHOT_BYTES:
            kernel, buffers = one_shot.one_shot, self._small_buffers
            programs = _ceiling(source.nbytes, 4 * THREADS)
        else:
            kernel, buffers = two_shot.two_shot, self._large_buffers
            tile, tiles, resident = _plan(self._size, bits, source.itemsize)
            programs = min(_programs(self._hardware, resident), _ceiling(count, self._size * tile))
            settings |= {"BITS": bits, "TILE": tile, "TILES": tiles, "SLOT": _SLOT_BYTES}
            settings |= _registers(target, THREADS * resident)
        mode = int(op is ReduceOp.MEAN or op is ReduceOp.MAX)
        arguments = source, out, count, buffers, self._status.address, self._rank, mode
        return Launch(kernel, programs, arguments, settings)


class SelfTest:
    """Checks that the kernels give correct sums on this host, before a group uses them."""

    def __init__(self, channel: Channel, members: Members, device: torch.device) -> None:
        """Prepares the inputs, and compiles and loads the kernels without launching them.

        A compile error thus surfaces before any rank waits for this one inside a kernel.
        """
        self._cases: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._launches: list[Launch] = []
        for seed, numel in enumerate(_SELF_TEST_NUMELS):
            generator = torch.Generator("cpu").manual_seed(seed)
            shape = members.size, numel
            parts = torch.randn(shape, generator=generator, dtype=torch.bfloat16, device="cpu")
            mine = parts[members.rank].to(device, copy=True)
            self._cases.append((mine, numerics.pairwise_sum(parts)))
            self._launches += channel.launches(mine, mine, ReduceOp.SUM, "fp")
        for launch in self._launches:
            launch.load()

    def run(self) -> bool:
        """Returns whether the all-reduces match the CPU's sums. All ranks call this together."""
        for launch in self._launches:
            launch.run()
        return all(torch.equal(result.cpu(), expected) for result, expected in self._cases)
