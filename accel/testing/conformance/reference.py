"""An independent NumPy implementation of accel's reductions, with test data and assertions.

It computes the exact bits that docs/numerics.md specifies. Floats are added in the canonical order,
a pairwise tree over the ranks such as (x0 + x1) + (x2 + x3), and the result is rounded to the
tensor's dtype at the end.

It shares no code with accel. torch is used only to convert between dtypes, because the
specification defines the final rounding as torch's.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16, *FLOAT8]
INTEGERS = [
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
]
COMPLEX = [torch.complex32, torch.complex64, torch.complex128]
DTYPES = [*FLOATS, *INTEGERS, *COMPLEX, torch.bool]
OPS = ["sum", "mean", "max", "min"]


def ops_for(dtype: torch.dtype) -> list[str]:
    return OPS[:2] if dtype.is_complex else OPS


def reduce(tensors: Sequence[Tensor], op: str = "sum") -> Tensor:
    """Returns the exact result that an all-reduce of `tensors`, one for each rank, must give."""
    tensors = [tensor.cpu() for tensor in tensors]
    dtype, shape = tensors[0].dtype, tensors[0].shape
    if dtype.is_complex:
        return torch.view_as_complex(reduce([torch.view_as_real(t) for t in tensors], op))
    flat = [t.reshape(-1) for t in tensors]
    with np.errstate(all="ignore"):
        if dtype.is_floating_point:
            wide = torch.float64 if dtype is torch.float64 else torch.float32
            result = torch.from_numpy(_floats([t.to(wide).numpy() for t in flat], op)).to(dtype)
        else:
            result = torch.from_numpy(_integers(np.stack([t.numpy() for t in flat]), op))
    return result.reshape(shape)


def _floats(level: list[NDArray[Any]], op: str) -> Any:
    """Reduces one array per rank. Sums use the pairwise tree. MAX and MIN order -0 below +0."""
    if op in ("max", "min"):
        rows = np.stack(level)
        best = rows.max(0) if op == "max" else rows.min(0)
        preferred = ((rows == 0) & (np.signbit(rows) == (op == "min"))).any(0)
        zero = np.where(preferred == (op == "max"), 0.0, -0.0).astype(rows.dtype)
        return np.where(best == 0, zero, best)
    count = level[0].dtype.type(len(level))
    while len(level) > 1:
        carried = level[-1:] if len(level) % 2 else []
        level = [level[i] + level[i + 1] for i in range(0, len(level) - 1, 2)] + carried
    return level[0] / count if op == "mean" else level[0].copy()


def _integers(rows: NDArray[Any], op: str) -> Any:
    if op == "mean":
        totals = [float(sum(map(int, column))) for column in rows.T.tolist()]
        return np.array(totals, dtype=np.float64) / len(rows)
    if op == "sum":
        return rows.sum(0, dtype=rows.dtype)
    return rows.max(0) if op == "max" else rows.min(0)


def random_tensor(seed: int, rank: int, numel: int, dtype: torch.dtype) -> Tensor:
    """Returns reproducible test data for one rank, on the CPU.

    Floats have mixed magnitudes, and include signed zeros, subnormals, infinities and random bit
    patterns. Integers cover their whole range.
    """
    if dtype.is_complex:
        parts = random_tensor(seed, rank, 2 * numel, dtype.to_real())
        return torch.view_as_complex(parts.view(numel, 2))
    if numel == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    rng = np.random.default_rng([seed, rank])
    if dtype is torch.bool:
        return torch.from_numpy(rng.random(numel) < rng.choice([0.1, 0.9]))
    noise = torch.from_numpy(rng.integers(0, 256, numel * dtype.itemsize, dtype=np.uint8))
    if not dtype.is_floating_point:
        return noise.view(dtype)
    values = rng.standard_normal(numel) * 2.0 ** rng.integers(-6, 6, numel)
    # Special values have the same positions on every rank, so that zeros are added to zeros and
    # subnormals to subnormals.
    kind = np.random.default_rng(seed).integers(0, 16, numel)
    values[kind == 0] *= 0.0
    values[kind == 1] *= torch.finfo(dtype).smallest_normal / 8
    values[(kind == 2) & (rng.random(numel) < 0.3)] *= np.inf
    tensor = torch.from_numpy(values).to(dtype)
    wild = torch.from_numpy(kind == 3)
    tensor.view(torch.uint8).view(numel, -1)[wild] = noise.view(numel, -1)[wild]
    return tensor


def random_tensors(seed: int, size: int, numel: int, dtype: torch.dtype) -> list[Tensor]:
    return [random_tensor(seed, rank, numel, dtype) for rank in range(size)]


def raw(tensor: Tensor) -> bytes:
    """Returns the tensor's bytes in row-major order, whatever its strides or device."""
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    dense.view(tensor.shape).copy_(tensor.detach())
    return dense.view(torch.uint8).numpy().tobytes() if dense.numel() else b""


def assert_same_bits(actual: Tensor, expected: Tensor) -> None:
    """Asserts equal dtype, shape and bits. Any NaN matches any other: payloads are unspecified."""
    _assert_alike(actual, expected)
    actual, expected = actual.cpu(), expected.cpu()
    if actual.is_complex():
        return assert_same_bits(torch.view_as_real(actual), torch.view_as_real(expected))
    bits = [np.frombuffer(raw(t), f"u{t.dtype.itemsize}") for t in (actual, expected)]
    wrong = bits[0] != bits[1]
    if actual.is_floating_point():
        wrong &= ~(actual.double().isnan() & expected.double().isnan()).reshape(-1).numpy()
    at = np.flatnonzero(wrong)[:5]
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} {actual.dtype} values differ, first at {at}:"
        f" {[hex(x) for x in bits[0][at]]} should be {[hex(x) for x in bits[1][at]]}"
    )


def assert_within_rounding(actual: Tensor, tensors: Sequence[Tensor], op: str) -> None:
    """Asserts that `actual` is the reduction of `tensors`, to within rounding error.

    The tolerance allows for any order of addition, with each step rounded to the tensors' dtype, as
    a library such as NCCL does. MAX, MIN and reductions of integers must be exact.
    """
    expected = reduce(tensors, op)
    if op in ("max", "min") or not (tensors[0].is_floating_point() or tensors[0].is_complex()):
        return assert_same_bits(actual, expected)
    _assert_alike(actual, expected)
    info, count = torch.finfo(actual.dtype), len(tensors)
    actual, expected, *rows = (
        (torch.view_as_real(t.cpu()) if t.is_complex() else t.cpu()).double()
        for t in (actual, expected, *tensors)
    )
    stacked = torch.stack(rows)
    magnitude = stacked.nan_to_num(0, 0, 0).abs().sum(0)
    # Skip elements where a partial sum could overflow, since that depends on the order of addition.
    # A float16 MEAN is always checked, because accel must compute it in float32.
    safe = magnitude < (np.inf if op == "mean" and info.max < 1e5 else info.max / 2)
    bound = info.eps * (magnitude * (count if op == "sum" else 1) + info.smallest_normal * count)
    is_close = ((actual - expected).abs() <= bound) | (actual == expected)
    wrong = ~(is_close | actual.isnan() & expected.isnan()) & safe
    wrong |= stacked.isnan().any(0) & ~actual.isnan()
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.numel()} {tensors[0].dtype} values are off by more than rounding:"
        f" {actual[wrong][:3].tolist()} should be {expected[wrong][:3].tolist()}"
    )


def _assert_alike(actual: Tensor, expected: Tensor) -> None:
    found, right = ((tensor.dtype, tuple(tensor.shape)) for tensor in (actual, expected))
    assert found == right, f"{found} should be {right}"
