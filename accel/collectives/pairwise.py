"""Implements `accel.all_pairwise_sum`."""

import contextlib
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..base.torch_internals import never_traced
from ..comm.communicator import communicator_for
from ..errors import AccelError
from ..ops import ReduceOp
from ..platforms import registry
from ..tensors import arguments, dtypes, flat, numerics
from ..tensors.float_mode import DefaultFloatMode
from ..tensors.subtrees import Subtrees
from . import reports, subtrees

_NAME = "all_pairwise_sum"
_BY_NAME = {name: dtype for dtype, name in dtypes.PLAIN_NAMES.items()}


@never_traced
def all_pairwise_sum(tensors: Iterable[Tensor], group: ProcessGroup | None = None) -> Tensor:
    """Returns, on every rank, the `pairwise_sum` of all ranks' `tensors`, joined in rank order.

    The bits do not depend on how the list is spread over the ranks. A rank's list may be empty, but
    not all may be. Autograd does not track the call.
    """
    comm = communicator_for(group)
    try:
        parts = list(tensors)
        report = _describe(parts)
    except Exception as error:
        with contextlib.suppress(AccelError):
            reports.gather(comm, _NAME, reports.of_error(error))
        raise
    found = reports.gather(comm, _NAME, report)
    reports.check(comm, found, _NAME, "dtype", "shape", "device")
    ends = [0, *itertools.accumulate(each["length"] for each in found)]
    if not ends[-1]:
        raise ValueError("all_pairwise_sum needs at least one tensor on some rank")
    first = next(each for each in found if each["length"])
    device = parts[0].device if parts else registry.platform_for(first["device"]).current_device()
    out = torch.empty(first["shape"], dtype=_BY_NAME[first["dtype"]], device=device)

    runs = [range(*pair) for pair in itertools.pairwise(ends)]
    with torch.inference_mode(), torch.autocast(device.type, enabled=False):
        tree = Subtrees(ends[-1], _add)
        for index, part in zip(runs[comm.rank], parts, strict=True):
            tree.add(range(index, index + 1), _widened(part))
        total = subtrees.total(
            comm, runs, tree.sums, tree.sums[0] if parts else _widened(out), _add
        )
        if out.dtype is torch.bool:
            return out.copy_(total.view(out.shape))
        target = flat.to_write(out, out.dtype.to_real())
        for wide, narrow in _blocks(total, target):
            numerics.finish_into(ReduceOp.SUM, wide, 1, narrow)
    return out


def _describe(parts: list[Tensor]) -> dict[str, Any]:
    if not parts:
        return {"length": 0}
    numerics.check_alike(parts, _NAME)
    for part in parts:
        arguments.check_tensor(part, "sum")
    if arguments.needs_gradient(*parts):
        raise ValueError("all_pairwise_sum has no gradient: detach the tensors")
    dtype, shape, device = dtypes.PLAIN_NAMES[parts[0].dtype], parts[0].shape, parts[0].device
    return {"length": len(parts), "dtype": dtype, "shape": list(shape), "device": device.type}


def _widened(part: Tensor) -> Tensor:
    """Returns a flat copy of `part` in which it can be added. Bools become counts."""
    if part.dtype is torch.bool:
        return part.reshape(-1).to(torch.int32)
    values = flat.to_read(part, part.dtype.to_real())
    wide = torch.empty_like(values, dtype=dtypes.accumulator(values.dtype))
    for narrow, block in _blocks(values, wide):
        numerics.widen_into(narrow, block)
    return wide


def _add(left: Tensor, right: Tensor) -> Tensor:
    # torch lacks addition for wide unsigned types. Signed addition gives the same bits.
    dtype = left.dtype if left.is_signed() else dtypes.SIGNED_OF_SIZE[left.itemsize]
    with DefaultFloatMode():
        for mine, theirs in _blocks(left.view(dtype), right.view(dtype)):
            mine.add_(theirs)
    return left


def _blocks(*tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    block = numerics.block_for(tensors[0])
    return zip(*(t.split(block) for t in tensors), strict=True) if tensors[0].numel() else ()
