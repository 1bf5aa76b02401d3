"""Runs `all_reduce_rms_norm`: in a reducer's fused kernel, or as an all-reduce and then a norm."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, cast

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
from ..platforms import fp8, registry
from ..tensors import flat, float8, nvfp4, traits
from ..tensors.arguments import needs_gradient
from ..tensors.norm import DTYPES, Norm, Normed
from . import checks

#: (the normalised output, the sum including the residual, whether a fused kernel ran)
_Outcome = tuple[Normed, Tensor, bool]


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
    if out_dtype is nvfp4.DTYPE and isinstance(out, Tensor):
        return fp8.encode_nvfp4(out, float8.as_tensor(x, scale)), total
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
        apart = plans.all_reduce(comm, x, "sum", None, None)
        return apart._replace(job=lambda: functools.partial(_apply, norm, apart.job()))
    weight, _, residual, scale, out_dtype, _ = options
    is_dense = flat.is_dense(x) and norm.weight is weight and norm.residual is residual
    x = flat.dense(x)
    plain, total = torch.empty_like(x, dtype=norm.out_dtype), torch.empty_like(x)

    def job() -> Callable[[], _Outcome]:
        exact, kind = torch.are_deterministic_algorithms_enabled(), Collective.ALL_REDUCE_RMS_NORM
        sums = Reduction(comm, ReduceOp.SUM, exact, collective=kind, layout=norm.width)
        call, reducers = sums.call_for(x), comm.reducers(x.device)
        reducer = next((r for r in reducers if call.numel and r.fuses(call, norm.width)), None)
        if reducer is None:
            sums.into(x, total)
            platform = registry.platform_of_tensors(x.device.type)
            return lambda: (*platform.add_rms_norm(total, norm), False)
        fused, out = norm, cast(Normed, plain)
        if out_dtype is nvfp4.DTYPE and reducer.fuses_nvfp4:
            fused = norm._replace(scale=float8.scale_for(x, scale), out_dtype=out_dtype)
            out = nvfp4.empty(x)
        reducer.all_reduce_rms_norm(call, x, fused, out, total)
        if key and is_dense and comm.prepared:
            comm.prepared.norms.keep(key, _prepare(reducer, x, fused, out, total))
        return lambda: (out, total, True)

    return Plan(job, [x], [plain, total])


def _prepare(
    reducer: Reducer, x: Tensor, norm: Norm, out: Normed, total: Tensor
) -> Callable[..., _Outcome] | None:
    if (launch := reducer.prepare_norm(x, norm, out, total)) is None:
        return None
    out_dtype, quantizes = norm.out_dtype, norm.scale is not None

    def repeat(x: Tensor, weight: Tensor, residual: Tensor | None, scale: Any) -> _Outcome:
        inputs = x, residual, weight, float8.as_tensor(x, scale) if quantizes else None
        total = torch.empty_like(x)
        if out_dtype is nvfp4.DTYPE:
            launch(*inputs, *(pair := nvfp4.empty(x)), total)
            return pair, total, True
        launch(*inputs, out := torch.empty_like(x, dtype=out_dtype), None, total)
        return out, total, True

    return repeat


def _apply(norm: Norm, total: Tensor) -> _Outcome:
    return *norm.apply(total), False
