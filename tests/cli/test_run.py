"""Tests `accel run`. tests/c10d/test_frameworks.py trains under it."""

import json
import os
import signal
import subprocess
import sys

import pytest

from accel.base.c10d_internals import HAS_PYTHON_BACKENDS
from support.accelerators import WITH_GPU, needs_gpu
from support.commands import ACCEL, run

RUN = [*ACCEL, "run"]

# Prints, for each way of asking for a backend, its names and what ran an all-reduce.
TWO_RANKS = """
import json, sys, tempfile, torch, torch.distributed as dist

def work(rank, store, device):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    found = {}
    for asked in (None, "gloo", "GLOO", "cpu:gloo" if device == "cpu" else "cuda:gloo,cpu:gloo"):
        group = asked and dist.new_group(backend=asked)
        with torch.autograd.profiler.profile() as profile:
            dist.all_reduce(x := torch.full((3,), rank + 1.0, device=device), group=group)
        ran = {e.name.split(":")[0] for e in profile.function_events if ":all_reduce" in e.name}
        dist.all_to_all_single(y := x[:2].clone(), x[:2] * rank, group=group)
        x = x.cpu()  # gloo sends only these
        dist.recv(x, 0, group) if rank else dist.send(x + 1, 1, group)
        assert (x.tolist(), y.tolist()) == ([3 + rank] * 3, [0, 3])
        found[str(asked)] = [dist.get_backend(group), (group or dist.group.WORLD).name(), *ran]
    dist.monitored_barrier()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(device))
    model(torch.full((1,), rank + 1.0, device=device)).backward()
    assert model.module.weight.grad.item() == 1.5
    dist.destroy_process_group()

    if device == "cpu":
        dist.init_process_group(init_method=f"file://{store}2", rank=rank, world_size=2)
        with torch.autograd.profiler.profile() as profile:
            dist.all_reduce(x)
        names = [e.name.split(":")[0] for e in profile.function_events if ":all_reduce" in e.name]
        found["default"] = [dist.get_backend_config(), *names]
        dist.destroy_process_group()
    if rank == 0:
        print(json.dumps(found))

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (f"{folder}/store", sys.argv[1]), 2)
"""


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_spawned_processes_get_accel_under_gloos_name(tmp_path, device):
    (script := tmp_path / "script.py").write_text(TWO_RANKS)
    env = {"GLOO_SOCKET_IFNAME": "lo"} | (WITH_GPU if device == "cuda" else {})
    theirs, ours = (
        json.loads(run(*prefix, sys.executable, script, device, env=env).stdout.splitlines()[-1])
        for prefix in ([], RUN)
    )
    assert {found[-1] for found in theirs.values()} == {"gloo"}
    assert ours == {asked: [*found[:-1], "accel"] for asked, found in theirs.items()}


@pytest.mark.slow
def test_gloo_beside_another_backend_is_replaced_where_torch_allows():
    code = """
import torch, torch.distributed as dist
# Another library may wrap the function that accel wraps.
c10d, create = dist.distributed_c10d, dist.distributed_c10d._new_process_group_helper
c10d._new_process_group_helper = lambda *given, **named: create(*given, **named)
dist.Backend.register_backend("other", dist.ProcessGroupGloo, devices=["meta"])
dist.init_process_group("cpu:gloo,meta:other", store=dist.HashStore(), rank=0, world_size=1)
with torch.autograd.profiler.profile() as profile:
    dist.all_reduce(torch.ones(1))
print(*(event.name for event in profile.function_events if ":all_reduce" in event.name))
"""
    done = run(*RUN, sys.executable, "-c", code, env={"GLOO_SOCKET_IFNAME": "lo"})
    ran = "accel" if HAS_PYTHON_BACKENDS else "gloo"
    assert done.stdout.splitlines()[-1] == f"{ran}:all_reduce"
    assert ("torch 2.14 or newer is needed" in done.stderr) == (ran == "gloo")


@pytest.mark.slow
def test_a_script_that_never_destroys_its_group_exits_quietly():
    code = """
import torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
model(torch.ones(1)).backward()
"""
    assert run(*RUN, sys.executable, "-c", code, env={"GLOO_SOCKET_IFNAME": "lo"}).stderr == ""


def python(code, *prefix, **options):
    return run(*prefix, sys.executable, "-c", code, **options).stdout


def test_a_process_without_torch_imports_nothing_more():
    code = "import sys; print(*sorted({*sys.modules} - {'sitecustomize'}), sys.path)"
    assert python(code, *RUN) == python(code)


def test_the_users_own_sitecustomize_and_path_still_work(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine'); answer = 42")
    code, env = "import sitecustomize; print(sitecustomize.answer)", {"PYTHONPATH": str(tmp_path)}
    # Each `accel run` is a Python process too.
    assert python(code, *RUN, *RUN, env=env).split() == ["mine"] * 3 + ["42"]


def test_an_old_torch_still_imports_and_its_source_can_be_read(tmp_path):
    """This stand-in lacks `_process_group_name`. torch_npu reads the other function's source."""
    source = "def _new_process_group_helper(): ...\n"
    (folder := tmp_path / "torch/distributed").mkdir(parents=True)
    (folder.parent / "__init__.py").touch()
    (folder / "distributed_c10d.py").write_text(source)
    code = f"""
import inspect, sys; sys.path.insert(0, {str(tmp_path)!r})
from torch.distributed.distributed_c10d import _new_process_group_helper as wrapper
print(wrapper.__name__, inspect.getsource(wrapper), end="")
"""
    assert python(code, *RUN) == f"create_with_accel {source}"


@pytest.mark.slow
def test_an_interpreter_without_accel_runs_unchanged(tmp_path):
    packages = [entry for entry in sys.path if entry.endswith("-packages")]
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    # A module of the user's may have the same name.
    (tmp_path / "accel.py").write_text("raise SystemExit('imported')")
    code = f"""
import sys; sys.path += {packages}
import torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print(type(dist.group.WORLD._get_backend(dist.torch.device("cpu"))).__name__)
"""
    bare = ["sh", "-c", 'cd "$0" && exec venv/bin/python -c "$1"', tmp_path, code]
    done = run(*RUN, *bare, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert done.stdout.splitlines()[-1] == "ProcessGroupGloo"


@pytest.mark.slow
def test_without_it_installing_accel_changes_nothing(installed, tmp_path):
    code = """
import sys, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print("accel" in sys.modules)
"""
    for prefix, imports in (([], "False"), ([installed / "accel", "run"], "True")):
        env = {"GLOO_SOCKET_IFNAME": "lo"}
        done = run(*prefix, installed / "python", "-c", code, env=env, cwd=tmp_path)
        assert done.stdout.splitlines()[-1] == imports


@pytest.mark.slow
@pytest.mark.skipif(not HAS_PYTHON_BACKENDS, reason="torch has entry points from 2.14")
def test_the_backends_name_needs_no_import():
    code = """
import torch, torch.distributed as dist
dist.init_process_group("accel", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(x := torch.tensor([5]), dist.ReduceOp.AVG)
print(dist.get_backend(), x.item())
"""
    assert python(code, env={"GLOO_SOCKET_IFNAME": "lo"}).endswith("accel 5\n")


def test_arguments_streams_and_the_exit_status_pass_through():
    words = ["--help", "a b", "", "$HOME", "--"]
    done = run(*RUN, "sh", "-c", 'printf "<%s>" "$@"; echo no >&2; exit 7', "sh", *words, code=7)
    assert (done.stdout, done.stderr) == ("".join(f"<{word}>" for word in words), "no\n")
    assert run(*RUN, "--", "sh", "-c", "yes | head -n 1").stderr == ""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_signals_reach_the_command(number):
    code = f"""
import signal, sys, time
signal.signal({number:d}, lambda *_: sys.exit(9))
print("ready", flush=True)
# Python does not handle a signal that arrives just before a sleep until that sleep ends.
for _ in range(600):
    time.sleep(0.1)
"""
    with subprocess.Popen([*RUN, sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        os.kill(process.pid, number)
        assert process.wait(30) == 9


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ([], 2, "give a command"),
        (["no-such\x1b[0m"], 127, r"cannot run 'no-such\x1b[0m'"),
        (["python train.py"], 127, "leave out the quotes"),
        ([__file__], 126, "put `python` or `torchrun` before it"),
    ],
)
def test_a_command_that_cannot_run_gets_a_clear_error(words, code, message):
    assert message in run(*RUN, *words, code=code).stderr
