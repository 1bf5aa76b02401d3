"""`accel bench`: checks accel's collectives, and times them against torch.distributed's."""

import argparse
import contextlib
import functools
import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from ..collectives.api import all_gather, all_reduce_, broadcast_, reduce_scatter
from ..collectives.explanation import explain
from ..errors import AccelError
from ..launcher import launch_info
from ..ops import ReduceOp
from ..runtime.job import Context, init, shutdown
from ..runtime.processes import spawn
from ..tensors import arguments, codecs
from . import bench_gpu, thresholds, timing
from .bench_options import format_size

# If stderr is not a terminal, progress is printed only once the run has lasted this long.
_QUIET_SECONDS = 2.0
# torch 2.13 renamed these two, and warns of the old names.
torch_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
torch_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def run(options: argparse.Namespace) -> None:
    """Runs the benchmark on the launcher's ranks, or spawns ranks if there is no launcher."""
    itemsize = getattr(torch, options.dtype).itemsize
    for nbytes in options.sizes:
        if nbytes % itemsize:
            raise AccelError(f"{nbytes} bytes is not a whole number of {options.dtype} values")
    if options.op == "mean" and not getattr(torch, options.dtype).is_floating_point:
        raise AccelError(f"--op mean needs a floating-point dtype, not {options.dtype}")
    if options.codecs and "all_reduce" not in options.collectives:
        raise AccelError("only all_reduce has codecs, but --collectives leaves it out")
    for codec in options.codecs:
        try:
            arguments.parse_codec(codec, ReduceOp(options.op), deterministic=False)
            arguments.check_codec_takes(getattr(torch, options.dtype), codec)
        except (TypeError, ValueError) as error:
            raise AccelError(str(error)) from None
    launch = launch_info()
    with _stdout_to_stderr():
        if launch.world_size == 1 and not launch.serves_store:
            report = spawn(_measure, options.ranks or 2, options)[0]
        elif options.ranks in (None, launch.world_size):
            report = _measure(init(), options)
            shutdown()
        else:
            started = launch.world_size
            raise AccelError(f"--ranks {options.ranks}, but the launcher started {started}")
    if launch.rank == 0:
        print(json.dumps(report, indent=2) if options.json else _table(report))


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Redirects file descriptor 1 to stderr, so that stdout holds only the report.

    Up to torch 2.10, gloo prints a line to stdout for each connection. NCCL does under NCCL_DEBUG.
    """
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def _is_exact(ctx: Context) -> bool:
    """Returns whether the default all-reduce must match the reference bit for bit."""
    return ctx.platform.name == "cpu"


def _measure(ctx: Context, options: argparse.Namespace) -> dict[str, Any]:
    """Benchmarks every size on this rank, and returns the report that `--json` prints."""
    # If the default group uses the "accel" backend, the baseline needs a separate group on the
    # platform's own library.
    library = ctx.platform.dist_backend
    is_ours = dist.get_backend() == ctx.platform.select_backend() != library
    theirs = dist.new_group(backend=library) if is_ours else None
    try:
        probe = torch.zeros(1, dtype=getattr(torch, options.dtype), device=ctx.device)
        dist.all_reduce(probe, arguments.TORCH_OPS[ReduceOp(options.op)], theirs)
    except RuntimeError as error:
        raise AccelError(
            f"there is nothing to compare with: torch cannot reduce {options.dtype} on"
            f" {ctx.device.type} over {dist.get_backend(theirs)} ({error})"
        ) from None
    start = time.monotonic()
    results = []
    cases = list(itertools.product(options.collectives, options.sizes))
    for index, (collective, nbytes) in enumerate(cases, 1):
        if ctx.rank == 0 and (sys.stderr.isatty() or time.monotonic() - start > _QUIET_SECONDS):
            print(f"[{index}/{len(cases)}] {collective} of {format_size(nbytes)}", file=sys.stderr)
        if collective == "all_reduce":
            results.append(_measure_all_reduce(ctx, options, nbytes, theirs))
        else:
            results.append(_measure_other(ctx, options, collective, nbytes, theirs))
    return {
        "ranks": ctx.world_size,
        "dtype": options.dtype,
        "op": options.op,
        "device": None if _is_exact(ctx) else ctx.platform.get_device_name(ctx.device),
        "torch_backend": str(dist.get_backend(theirs)),
        "host": timing.describe_host(),
        "results": results,
        "quick_reduce_settings": thresholds.supported(results),
        "captured_quick_reduce_settings": thresholds.supported(results, "captured_speedup"),
    }


def _measure_all_reduce(
    ctx: Context, options: argparse.Namespace, nbytes: int, theirs: dist.ProcessGroup | None
) -> dict[str, Any]:
    """Checks and times one size: accel's default, each codec, and torch on the group `theirs`."""
    dtype, op = getattr(torch, options.dtype), ReduceOp(options.op)
    numel = nbytes // dtype.itemsize
    values = timing.rank_data(ctx.rank, numel, dtype)
    tensor = torch.empty_like(values, device=ctx.device)
    calls: dict[str, Callable[[], object]] = {}
    by_codec: dict[str, dict[str, object]] = {}
    for codec in (None, *options.codecs):
        chosen = explain(tensor, op=op, codec=codec)
        result = all_reduce_(tensor.copy_(values), op, codec=codec)
        error = timing.relative_error(result, ctx.world_size, op)
        if chosen.codec in codecs.BITS:
            # This limit is above the codec's error on Gaussian data, but far below the error that a
            # missing or stale contribution from a rank would cause.
            right = error < 4 / 2 ** codecs.BITS[chosen.codec]
        else:
            right = timing.is_right(result, ctx.world_size, op, _is_exact(ctx) or codec is not None)
        timing.check(right, f"all_reduce of {format_size(nbytes)}")
        name = codec or "accel"
        by_codec[name] = {"reducer": chosen.reducer, "codec": chosen.codec, "error": error}
        calls[name] = functools.partial(all_reduce_, tensor, op, codec=codec)
    calls["torch"] = functools.partial(dist.all_reduce, tensor, arguments.TORCH_OPS[op], theirs)

    reset = functools.partial(tensor.copy_, values)
    synchronize = torch.get_device_module(ctx.device).synchronize
    seconds = timing.compare(calls, reset, options.rounds, synchronize)
    row = _row("all_reduce", nbytes, seconds)
    # Ranks that share a GPU use gloo, which a graph cannot hold.
    has_library = ctx.platform.dist_backend in dist.get_backend_config(theirs)
    if options.codecs and ctx.platform.is_cuda_alike() and has_library:
        row |= bench_gpu.measure(calls, by_codec, reset, op, options.rounds)
    default = by_codec.pop("accel")
    for name, facts in by_codec.items():
        facts.update(codec=name, us=seconds[name] * 1e6, speedup=seconds["torch"] / seconds[name])
    return row | default | {"codecs": list(by_codec.values())}


def _measure_other(
    ctx: Context,
    options: argparse.Namespace,
    collective: str,
    nbytes: int,
    theirs: dist.ProcessGroup | None,
) -> dict[str, Any]:
    """Checks and times one size of another collective. `nbytes` is that of its larger tensor."""
    dtype, op, size = getattr(torch, options.dtype), ReduceOp(options.op), ctx.world_size
    numel = nbytes // dtype.itemsize
    numel += 0 if collective == "broadcast" else -numel % size
    values = timing.rank_data(ctx.rank, numel, dtype)
    whole = values.to(ctx.device, copy=True)
    part, error = whole[: numel // size].clone(), 0.0
    calls: tuple[Callable[[], object], Callable[[], object]]
    # accel's calls allocate their results, so torch's do too.
    if collective == "reduce_scatter":
        ours = functools.partial(reduce_scatter, whole, op)
        torch_op = arguments.TORCH_OPS[op]
        calls = ours, lambda: torch_scatter(torch.empty_like(part), whole, torch_op, theirs)
        result = all_gather(ours())
        right = timing.is_right(result, size, op, _is_exact(ctx))
        error = timing.relative_error(result, size, op)
    elif collective == "all_gather":
        ours = functools.partial(all_gather, part)
        calls = ours, lambda: torch_gather(torch.empty_like(whole), part, theirs)
        parts = [timing.rank_data(rank, numel, dtype)[: len(part)] for rank in range(size)]
        right = torch.equal(ours().cpu(), torch.cat(parts))
    else:
        ours = functools.partial(broadcast_, whole)
        calls = ours, lambda: dist.broadcast(whole, 0, theirs)
        right = torch.equal(ours().cpu(), timing.rank_data(0, numel, dtype))
    timing.check(right, f"{collective} of {format_size(nbytes)}")

    synchronize = torch.get_device_module(ctx.device).synchronize
    named = {"accel": calls[0], "torch": calls[1]}
    seconds = timing.compare(named, lambda: None, options.rounds, synchronize)
    reducer = explain(part if collective == "all_gather" else whole, collective=collective).reducer
    facts: dict[str, Any] = {"reducer": reducer, "codec": None, "error": error, "codecs": []}
    return _row(collective, whole.nbytes, seconds) | facts


def _row(collective: str, nbytes: int, seconds: dict[str, float]) -> dict[str, Any]:
    return {
        "collective": collective,
        "bytes": nbytes,
        "accel_us": seconds["accel"] * 1e6,
        "accel_gb_per_s": nbytes / seconds["accel"] / 1e9,
        "torch_us": seconds["torch"] * 1e6,
        "torch_gb_per_s": nbytes / seconds["torch"] / 1e9,
        "speedup": seconds["torch"] / seconds["accel"],
    }


def _table(report: dict[str, Any]) -> str:
    host, theirs = report["host"], report["torch_backend"]
    hardware = report["device"] or f"{host['cores']} cores of {host['processor']}"
    lines = []
    for collective, rows in itertools.groupby(report["results"], lambda row: row["collective"]):
        op = f" {report['op'].upper()}" if "reduce" in collective else ""
        lines += [
            f"{collective}{op} of {report['dtype']}, {report['ranks']} ranks, {hardware},"
            f" torch {host['torch']}",
            f"{'size':>9} {'reducer':>12} {'codec':>5} {'accel us':>11} {'GB/s':>7}"
            f" {theirs + ' us':>11} {'GB/s':>7} {'speedup':>8} {'error':>8}",
        ]
        lines += [
            f"{format_size(row['bytes']):>9} {way['reducer']:>12} {way['codec'] or '-':>5}"
            f" {way['us']:>11,.1f} {row['bytes'] / way['us'] / 1000:>7.3f}"
            f" {row['torch_us']:>11,.1f} {row['torch_gb_per_s']:>7.3f}"
            f" {way['speedup']:>7.1f}x {way['error']:>8.3%}"
            for row in rows
            for way in (row | {"us": row["accel_us"]}, *row["codecs"])
        ]
    lines += bench_gpu.lines(report["results"], theirs)
    how = "to within rounding" if report["device"] else "bit for bit"
    lines.append(f"Every lossless result was checked, {how}, on every rank.")
    if any(row["codecs"] for row in report["results"]):
        lines += thresholds.lines(report["quick_reduce_settings"])
    if report["captured_quick_reduce_settings"]:
        lines += thresholds.lines(report["captured_quick_reduce_settings"], "captured")
    return "\n".join(lines)
