"""What `accel bench --codecs` also times on a GPU: captured calls, and symmetric memory."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from ..base import c10d_symmetric, settings
from ..collectives.api import all_reduce
from ..collectives.graphs import graph_capture
from ..ops import ReduceOp
from . import timing
from .bench_options import format_size

Call: TypeAlias = Callable[[], object]

_CALLS_IN_A_GRAPH = 10
# NCCL's watchdog must have seen the earlier calls end. Older torch polls them even in a capture.
_WATCHDOG_SECONDS = 0.3


def measure(
    calls: dict[str, Call],
    by_codec: dict[str, dict[str, object]],
    reset: Callable[[], torch.Tensor],
    op: ReduceOp,
    rounds: int,
) -> dict[str, Any]:
    """Adds the times of captured calls to `by_codec`, and returns those of torch's calls."""
    found = _symmetric_calls(reset(), op)
    symmetric = {} if isinstance(found, str) else found
    eager = timing.compare(symmetric, reset, rounds, torch.cuda.synchronize)
    # A graph cannot hold a step on the host.
    is_checked = all_reduce(settings.checks_calls(), ReduceOp.MAX)
    ours = [name for name, way in by_codec.items() if way["reducer"] != "host" and not is_checked]
    chosen = {name: calls[name] for name in (*ours, "torch")}
    captured = _time_captured(chosen | symmetric, reset, rounds)
    for name in ours:
        speedup = captured["torch"] / captured[name]
        by_codec[name].update(captured_us=captured[name] * 1e6, captured_speedup=speedup)
    return {
        "torch_captured_us": captured["torch"] * 1e6,
        "torch_symmetric": [
            {"name": name, "us": eager[name] * 1e6, "captured_us": captured[name] * 1e6}
            for name in symmetric
        ],
        "torch_symmetric_unusable": found if isinstance(found, str) else None,
    }


def lines(rows: Sequence[Mapping[str, Any]], library: str) -> list[str]:
    """Formats what `measure` has added to a report's rows."""
    rows = [row for row in rows if "torch_captured_us" in row]
    found = [f"{'size':>9} {'all_reduce':>24} {'eager us':>11} {'captured us':>12}"] * bool(rows)
    for row in rows:
        ways = [(library, row["torch_us"], row["torch_captured_us"])]
        ways += [
            (f"symmetric {w['name']}", w["us"], w["captured_us"]) for w in row["torch_symmetric"]
        ]
        ways += [
            (f"accel {w['codec']}", w["us"], w["captured_us"])
            for w in row["codecs"]
            if "captured_us" in w
        ]
        size = format_size(row["bytes"])
        found += [
            f"{size:>9} {name:>24} {us:>11,.1f} {replayed:>12,.1f}" for name, us, replayed in ways
        ]
    reasons = dict.fromkeys(filter(None, (row["torch_symmetric_unusable"] for row in rows)))
    return found + [f"torch's symmetric memory was not timed: {reason}" for reason in reasons]


def _time_captured(calls: Mapping[str, Call], reset: Call, rounds: int) -> dict[str, float]:
    """Returns the seconds per call of each of `calls`, replayed from a graph."""
    graphs = {name: torch.cuda.CUDAGraph() for name in calls}
    torch.cuda.synchronize()
    time.sleep(_WATCHDOG_SECONDS)
    with graph_capture() as capture:
        for name, call in calls.items():
            with torch.cuda.graph(graphs[name], stream=capture.stream):
                for _ in range(_CALLS_IN_A_GRAPH):
                    call()
    replays = {name: graph.replay for name, graph in graphs.items()}
    seconds = timing.compare(replays, reset, rounds, torch.cuda.synchronize)
    capture.check()
    return {name: value / _CALLS_IN_A_GRAPH for name, value in seconds.items()}


def _symmetric_calls(values: torch.Tensor, op: ReduceOp) -> dict[str, Call] | str:
    """Checks torch's symmetric-memory all-reduces of `values`, and returns them by name.

    If they do not run on every rank, it returns the reason instead.
    """
    if op is not ReduceOp.SUM or values.dtype not in (torch.float32, torch.bfloat16):
        return "it only sums float32 and bfloat16"
    tensor, calls, reason = None, {}, "it failed on another rank"
    # The ranks agree after each step, because the next would wait for a rank that has failed.
    for step in ("allocate", "share", "run"):
        has_worked = True
        try:
            if tensor is None:
                tensor = c10d_symmetric.empty_like(values)
            elif step == "share":
                calls = c10d_symmetric.all_reduces(tensor, dist.group.WORLD)
            else:
                results = [(tensor.copy_(values), call().cpu())[1] for call in calls.values()]
        except RuntimeError as error:
            has_worked, reason = False, str(error).strip().partition("\n")[0]
        if not all_reduce(has_worked, ReduceOp.MIN):
            return reason
    for name, result in zip(calls, results, strict=True):
        timing.check(timing.is_right(result, dist.get_world_size(), op, False), f"torch's {name}")
    return dict(calls)
