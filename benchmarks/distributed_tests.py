"""Times trivial two-rank tests under accel's pytest plugin, against `mp.spawn` in each test.

Each measurement is a whole run of pytest, from starting Python to its exit.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WITH_THE_PLUGIN = """
import pytest, torch, torch.distributed as dist

@pytest.mark.distributed(world_size=2)
@pytest.mark.parametrize("number", range({tests}))
def test_sum(accel_ctx, number):
    dist.all_reduce(x := torch.tensor([number + accel_ctx.rank]))
    assert x.item() == 2 * number + 1
"""

WITH_SPAWN = """
import pytest, torch, torch.distributed as dist, torch.multiprocessing as mp

def on_rank(rank, number, store):
    dist.init_process_group("gloo", f"file://{{store}}", rank=rank, world_size=2)
    dist.all_reduce(x := torch.tensor([number + rank]))
    assert x.item() == 2 * number + 1
    dist.destroy_process_group()

@pytest.mark.parametrize("number", range({tests}))
def test_sum(number, tmp_path):
    mp.spawn(on_rank, (number, tmp_path / "store"), nprocs=2)
"""


def seconds(source: str, tests: int, *options: str) -> float:
    environment = os.environ | {"ACCEL_PLATFORM": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_trivial.py").write_text(source.format(tests=tests))
        command = [sys.executable, "-m", "pytest", "-q", *options]
        start = time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        elapsed = time.perf_counter() - start
    if done.returncode or f"{tests} passed" not in done.stdout:
        sys.exit(done.stdout + done.stderr)
    return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=5, help="how often to time the plugin's run")
    options = parser.parse_args()
    tests, plugin = options.tests, ("-p", "accel.testing.plugin")
    runs = [seconds(WITH_THE_PLUGIN, tests, *plugin) for _ in range(options.rounds)]
    ours = statistics.median(runs)
    print(f"{tests} tests on {len(os.sched_getaffinity(0))} cores")
    print(f"plugin: {ours:.1f} s (from {min(runs):.1f} to {max(runs):.1f})", flush=True)
    more = seconds(WITH_THE_PLUGIN, tests + 1000, *plugin)
    print(f"plugin, each of 1000 further tests: {more - ours:.1f} ms", flush=True)
    theirs = seconds(WITH_SPAWN, tests)
    print(f"mp.spawn per test: {theirs:.1f} s, {theirs / ours:.0f} times as long")


if __name__ == "__main__":
    main()
