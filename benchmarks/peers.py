"""Times accel's CPU all-reduce against gloo, Open MPI and DeepSpeed's shared-memory kernel.

    pip install -r benchmarks/requirements.txt
    python benchmarks/peers.py --ranks 2,4,8 --out results.json
    python benchmarks/report.py results.json

The implementations, called contenders here, run interleaved in the same processes and on the same
tensor. Each one's result is checked before timing.
"""

import argparse
import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import accel
from accel.cli import timing
from accel.cli.bench_options import format_size, parse_sizes, positive
from accel.launcher import launch_environment

# Given a tensor, a contender returns the call to time, or None if it lacks the dtype.
Contender = Callable[[torch.Tensor], Callable[[], object] | None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", default="2,4,8")
    parser.add_argument("--sizes", type=parse_sizes, default="64,4K,64K,1M,16M,128M")
    parser.add_argument("--dtypes", default="float32,bfloat16")
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument("--without", default="", help="contenders to leave out, such as deepspeed")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        run_rank(options)
    else:
        run_jobs(options)


def run_jobs(options: argparse.Namespace) -> None:
    report: dict[str, Any] = {"host": timing.describe_host(), "cells": []}
    for ranks in options.ranks.split(","):
        environment = os.environ | {
            "OMP_NUM_THREADS": "1",
            "DS_ACCELERATOR": "cpu",
            "MASTER_PORT": str(accel.find_available_port()),
        }
        with tempfile.NamedTemporaryFile("r") as part:
            # Do not bind ranks to cores: gloo needs a second core for its network thread.
            launcher = ["mpiexec", "-n", ranks, "--bind-to", "none", "--oversubscribe"]
            worker = [sys.executable, __file__, *sys.argv[1:], "--worker", part.name]
            subprocess.run([*launcher, *worker], env=environment, check=True)
            measured = json.load(part)
        report["host"] |= measured["versions"]
        report["cells"] += measured["cells"]
        options.out.write_text(json.dumps(report, indent=1) + "\n")


def run_rank(options: argparse.Namespace) -> None:
    from mpi4py import MPI

    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    os.environ.update(launch_environment(rank, size, "127.0.0.1", int(os.environ["MASTER_PORT"])))
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="False", ACCEL_CPU_TRANSPORT="shm")
    accel.init()
    os.environ["ACCEL_CPU_TRANSPORT"] = "gloo"
    over_gloo, gloo = dist.new_group(), dist.new_group(backend="gloo")
    assert accel.explain(0.0, over_gloo).reducer == "gloo"

    def mpi(tensor: torch.Tensor) -> Callable[[], object] | None:
        if tensor.dtype is torch.bfloat16:
            return None
        return functools.partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, tensor.numpy(), MPI.SUM)

    contenders: dict[str, Contender] = {
        "accel": lambda t: functools.partial(accel.all_reduce_, t),
        "accel-gloo": lambda t: functools.partial(accel.all_reduce_, t, "sum", over_gloo),
        "gloo": lambda t: functools.partial(dist.all_reduce, t, group=gloo),
        "mpi": mpi,
        "copy": lambda t: functools.partial(torch.empty_like(t).copy_, t),
    }
    versions = {"mpi": MPI.Get_library_version().split(",")[0]}
    left_out = options.without.split(",")
    if "deepspeed" not in left_out:
        contenders["deepspeed"], versions["deepspeed"] = load_deepspeed(rank, size)
    contenders = {name: value for name, value in contenders.items() if name not in left_out}

    cells = []
    for dtype in options.dtypes.split(","):
        for nbytes in options.sizes:
            us = measure(contenders, getattr(torch, dtype), nbytes, options.rounds)
            cells.append({"ranks": size, "dtype": dtype, "bytes": nbytes, "us": us})
            if rank == 0:
                figures = "  ".join(f"{name} {value:,.1f}" for name, value in us.items())
                print(f"{size} ranks, {dtype}, {format_size(nbytes)}: {figures}", flush=True)
    if rank == 0:
        Path(options.worker).write_text(json.dumps({"versions": versions, "cells": cells}))


def load_deepspeed(rank: int, size: int) -> tuple[Contender, str]:
    import deepspeed
    from deepspeed.ops.op_builder import ShareMemCommBuilder

    os.environ["LOCAL_SIZE"] = str(size)
    ShareMemCommBuilder().load(verbose=False).initialize(size, rank)
    dist.barrier()
    # DeepSpeed leaks a 66 MiB file per rank. After the barrier all ranks have mapped the files, so
    # they can be unlinked.
    for path in Path("/dev/shm").glob(f"deepspeed_allreduce_*_{os.environ['MASTER_PORT']}_{rank}"):
        with contextlib.suppress(OSError):
            path.unlink()
    kernel = torch.ops.deepspeed.inference_all_reduce_.default
    return lambda tensor: functools.partial(kernel, tensor), deepspeed.__version__


def measure(
    contenders: dict[str, Contender], dtype: torch.dtype, nbytes: int, rounds: int
) -> dict[str, float]:
    numel = nbytes // dtype.itemsize
    values = timing.rank_data(dist.get_rank(), numel, dtype)
    right = timing.expected(dist.get_world_size(), numel, dtype, accel.ReduceOp.SUM)
    tensor = values.clone()
    calls = {name: call for name, prepare in contenders.items() if (call := prepare(tensor))}
    for name, call in calls.items():
        tensor.copy_(values)
        call()
        if name.startswith("accel"):
            timing.check(torch.equal(tensor, right), name)
        elif name != "copy":
            # The other libraries add in different orders, and some round after each addition.
            error = (tensor - right).abs_().max() / right.abs().max()
            timing.check(bool(error < 8 * torch.finfo(dtype).eps), name)
    seconds = timing.compare(calls, functools.partial(tensor.copy_, values), rounds)
    return {name: round(value * 1e6, 2) for name, value in seconds.items()}


if __name__ == "__main__":
    main()
