"""Runs `all_reduce_rms_norm`: in a reducer's fused kernel, or as an all-reduce and then a norm."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..base import fusion_stats
from ..base.torch_internals import never_traced
from ..collectives import plans
from ..comm import general_path
from ..comm.communicator import Communicator, communicator_for
from ..comm.dispatch import Reduction
from ..comm.reducer import Reducer
from ..comm.task import Plan
from ..ops import Collective, ReduceOp
from ..platforms import registry
from ..tensors import flat, float8, nvfp4, traits
from ..tensors.arguments import needs_gradient
from ..tensors.norm import DTYPES, Norm
from . import checks

#: (the normalised output, the sum including the residual, whether a fused kernel ran)
_Outcome = tuple[Tensor, Tensor, bool]


@never_traced
def perform(
    x: Tensor,
    weight: Tensor,
    eps: float,
    residual: Tensor | None,
    scale: Tensor | float | None,
    out_dtype: torch.dtype | None,
    weighting: int,
    group: Any,
    site: str = "",
) -> tuple[Any, Tensor]:
    """Runs `all_reduce_rms_norm` eagerly. An NVFP4 result is the pair of `nvfp4.encode`.

    `weighting` is a `Weighting`.
    If the fusion pass inserted this call, `site` is the id under which to record how it ran, for
    `Backend.report`. Otherwise `site` is empty.
    """
    comm = communicator_for(group)
    given = x, weight, eps, residual, scale, out_dtype, int(weighting)
    key = traits.of(given) if comm.prepared else None
    if key and comm.has_fast_paths and comm.prepared and (repeat := comm.prepared.norms.get(key)):
        out, total, is_fused = repeat(x, weight, residual, scale)
    else:
        out, total, is_fused = _fast_path(comm, *given) or _general(comm, x, key, *given[1:])
    if site:
        fusion_stats.runs[site].add((x.numel() // x.shape[-1], is_fused))
    if out_dtype is nvfp4.DTYPE:
        return nvfp4.encode(out, float8.as_tensor(x, scale)), total
    return out, total


def _fast_path(
    comm: Communicator,
    x: Any,
    weight: Any,
    eps: Any,
    residual: Any,
    scale: Any,
    out_dtype: Any,
    weighting: int,
) -> _Outcome | None:
    """Runs the call on the communicator's CPU fast path, which skips most checks in Python.

    Returns None if the fast path does not apply or an argument is bad. The caller then uses
    `_general`, which raises any error and notifies the other ranks.
    """
    run = comm.fast_path_norm
    if run is None or type(x) is not Tensor or not x.is_cpu:
        return None
    try:
        out_dtype = checks.out_dtype_if_valid(x, weight, eps, residual, scale, out_dtype)
        if out_dtype is None or x.dtype not in DTYPES or needs_gradient(x, weight, residual, scale):
            return None
        scale = None if scale is None else float8.scale_for(x, scale)
        if out_dtype is nvfp4.DTYPE:
            scale, out_dtype = None, x.dtype
        out, total = torch.empty_like(x, dtype=out_dtype), torch.empty_like(x)
    except Exception:
        return None
    is_fused = run(x, Norm(weight, eps, residual, scale, out_dtype, weighting), out, total)
    return None if is_fused is None else (out, total, is_fused)


def _general(comm: Communicator, x: Tensor, *options: Any) -> _Outcome:
    """Validates the arguments, then runs a fused kernel or else an all-reduce and a norm."""
    outcome: _Outcome = general_path.perform(_plan, comm, x, False, *options)()
    return outcome


def _plan(comm: Communicator, x: Tensor, key: Hashable, *options: Any) -> Plan:
    """Plans the all-reduce. Its result is a function that does the rest, without the turn.

    A fused call is also prepared, for later calls whose traits are `key`.
    """
    norm = checks.norm_for(x, *options)
    if needs_gradient(x, norm.weight, norm.residual, norm.scale) or x.dtype not in DTYPES:
        plain = plans.all_reduce(comm, x, "sum", None, None)
        return plain._replace(job=lambda: functools.partial(_apply, norm, plain.job()))
    weight, _, residual = options[:3]
    is_dense = flat.is_dense(x) and norm.weight is weight and norm.residual is residual
    x = flat.dense(x)
    out, total = torch.empty_like(x, dtype=norm.out_dtype), torch.empty_like(x)

    def job() -> Callable[[], _Outcome]:
        if reducer := _sum(comm, x, norm, out, total):
            if key and is_dense and comm.prepared:
                comm.prepared.norms.keep(key, _prepare(reducer, x, norm, out, total))
            return lambda: (out, total, True)
        platform = registry.platform_of_tensors(x.device.type)
        return lambda: (*platform.add_rms_norm(total, norm), False)

    return Plan(job, [x], [out, total])


def _prepare(
    reducer: Reducer, x: Tensor, norm: Norm, out: Tensor, total: Tensor
) -> Callable[..., _Outcome] | None:
    if (launch := reducer.prepare_norm(x, norm, out, total)) is None:
        return None
    out_dtype, quantizes = norm.out_dtype, norm.scale is not None

    def repeat(x: Tensor, weight: Tensor, residual: Tensor | None, scale: Any) -> _Outcome:
        out, total = torch.empty_like(x, dtype=out_dtype), torch.empty_like(x)
        launch(x, residual, weight, float8.as_tensor(x, scale) if quantizes else None, out, total)
        return out, total, True

    return repeat


def _apply(norm: Norm, total: Tensor) -> _Outcome:
    return *norm.apply(total), False


def _sum(comm: Communicator, x: Tensor, norm: Norm, out: Tensor, total: Tensor) -> Reducer | None:
    """Runs the all-reduce, fused with the norm if a reducer can do that. Returns that reducer.

    If it was fused, `out` and `total` hold the final results. If not, `total` holds only the sum
    over ranks, and the caller must still add the residual and apply the norm.
    """
    exact, kind = torch.are_deterministic_algorithms_enabled(), Collective.ALL_REDUCE_RMS_NORM
    sums = Reduction(comm, ReduceOp.SUM, exact, collective=kind, layout=norm.width)
    call = sums.call_for(x)
    for reducer in comm.reducers(x.device):
        if call.numel and reducer.fuses(call, norm.width):
            reducer.all_reduce_rms_norm(call, x, norm, out, total)
            return reducer
    sums.into(x, total)
    return None
