"""Tests init, shutdown and spawn, with and without a launcher."""

import itertools
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import accel
from support.commands import run
from support.ranks import Ranks, on, shared_port


def test_collectives_work_with_no_group_at_all():
    x = torch.randn(3, 4).t()
    y = accel.all_reduce(x, "mean")
    assert torch.equal(y, x)
    assert y.data_ptr() != x.data_ptr()
    assert torch.equal(accel.all_reduce_(x), y)
    assert repr(accel.all_reduce([2, 0.5], "mean")) == "[2.0, 0.5]"
    assert str(accel.explain(x)) == "all_reduce runs on local"
    assert not dist.is_initialized()


def test_a_launched_rank_without_a_group_raises(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(accel.AccelError, match=r"2 ranks .* accel.init\(\)"):
        accel.all_reduce(1)


def serve_from_rank_0(rank, port):
    """Makes the next `accel.init` host the store on rank 0, instead of using the launcher's."""
    del os.environ["TORCHELASTIC_USE_AGENT_STORE"]
    os.environ["MASTER_PORT"] = str(port)


@pytest.mark.distributed(2, init=False)
@on(None)
@pytest.mark.parametrize("store", ["launcher", "rank 0"])
def test_init_works_again_after_shutdown(rank, store):
    if store == "rank 0":
        serve_from_rank_0(rank, shared_port())
    before = dict(os.environ)
    for end in (accel.shutdown, dist.destroy_process_group, accel.shutdown):
        ctx = accel.init(timeout=60)
        assert accel.init() is ctx
        assert (ctx.rank, ctx.local_rank, ctx.world_size) == (rank, rank, 2)
        assert (ctx.device, ctx.platform) == (torch.device("cpu"), accel.get_platform("cpu"))
        assert accel.all_reduce(rank + 1) == 3
        end()
        assert not dist.is_initialized()
        assert os.environ == before


def init(rank, timeout=60):
    accel.init(timeout=timeout)


def test_init_names_a_rank_that_never_starts():
    with Ranks(3, init=False) as ranks:
        for error in ranks.errors(init, 1, on=[0, 2]):
            assert (type(error), error.ranks) == (accel.CollectiveTimeoutError, (1,))


def test_ctrl_c_ends_init():
    with Ranks(2, init=False) as ranks:
        ranks.run(serve_from_rank_0, accel.find_available_port())
        ranks.start(init, on=[0])
        time.sleep(1)
        assert ranks.interrupt(0) < 1


TWO = {"RANK": "0", "WORLD_SIZE": "2"}


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK=2 must be less than WORLD_SIZE=2"),
        ({"RANK": "x", "WORLD_SIZE": "2"}, "RANK='x'"),
        ({"RANK": "1"}, "WORLD_SIZE is not"),
        ({"WORLD_SIZE": "2"}, "RANK is not"),
        (TWO, "MASTER_ADDR is not"),
        (TWO | {"MASTER_ADDR": "localhost", "MASTER_PORT": "70000"}, "MASTER_PORT=70000"),
        ({"ACCEL_CPU_TRANSPORT": "rdma"}, "ACCEL_CPU_TRANSPORT='rdma' .* auto, shm, gloo"),
        ({"ACCEL_CPU_ISA": "sse"}, "ACCEL_CPU_ISA='sse' .* auto, avx512, avx2, portable"),
        ({"ACCEL_CPU_CHUNK_BYTES": "1"}, "ACCEL_CPU_CHUNK_BYTES='1' .* from 64"),
        ({"ACCEL_PLATFORM": "tpu"}, "ACCEL_PLATFORM=tpu: .* use one of cuda, rocm, npu, .*cpu"),
    ],
)
def test_a_bad_variable_is_named(monkeypatch, environment, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(accel.AccelError, match=message):
        accel.init()
    assert not dist.is_initialized()


@pytest.mark.distributed(2, fresh=True)
@on(None)
def test_one_ranks_bad_setting_is_named_on_all(rank):
    os.environ["ACCEL_CPU_TRANSPORT"] = "rdma" if rank else "auto"
    with pytest.raises(accel.AccelError, match="rank 1: ACCEL_CPU_TRANSPORT='rdma'"):
        accel.all_reduce(1, group=dist.new_group())


@pytest.mark.distributed(2, init=False)
@on(None)
def test_different_versions_are_named(rank):
    accel.__version__ = f"9.{rank}"
    with pytest.raises(accel.AccelError, match=r"rank 0: accel 9\.0; rank 1: accel 9\.1"):
        accel.init(timeout=60)


def test_an_available_port_can_be_bound():
    port = accel.find_available_port()
    with socket.create_server(("127.0.0.1", port)) as server:
        assert server.getsockname()[1] == port
        assert accel.find_available_port() != port


def test_an_available_port_is_not_one_that_a_new_connection_may_get():
    state, ports = random.getstate(), [accel.find_available_port() for _ in range(20)]
    assert max(ports) < 32768
    assert random.getstate() == state


def scale_and_sum(ctx, factor):
    return ctx.rank, accel.all_reduce(torch.full((100_000,), ctx.rank * factor)).to(
        torch.float8_e5m2
    )


@pytest.mark.slow
def test_spawn_returns_results_by_rank():
    results = accel.spawn(scale_and_sum, 3, 0.5)
    assert [rank for rank, _ in results] == [0, 1, 2]
    assert all(total.float().unique().tolist() == [1.5] for _, total in results)


def fail_on_rank_1(ctx, how, folder):
    (folder / str(os.getpid())).touch()
    accel.all_reduce(1)
    if ctx.rank == 2 and how != "misuse":
        time.sleep(600)
    if ctx.rank != 1:
        accel.all_reduce(1)
    if how == "misuse":
        accel.all_reduce(None)
    if how == "raise":
        raise KeyError("the cause")
    os.kill(os.getpid(), signal.SIGKILL) if how == "kill" else os._exit(0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", r"(?s)rank 1 failed:.*fail_on_rank_1.*KeyError: 'the cause'"),
        ("misuse", r"(?s)rank 1 failed:.*TypeError: cannot reduce a NoneType"),
        ("kill", "rank 1 was killed by signal 9"),
        ("exit", "rank 1 exited with code 0 before"),
    ],
)
def test_spawn_reports_the_rank_at_fault_and_ends_the_others(tmp_path, how, message):
    with pytest.raises(accel.AccelError, match=message) as caught:
        accel.spawn(fail_on_rank_1, 3, how, tmp_path)
    assert isinstance(caught.value.__cause__, KeyError) == (how == "raise")
    assert [Path("/proc", path.name).exists() for path in tmp_path.iterdir()] == [False] * 3


def test_spawn_refuses_what_it_cannot_send():
    with pytest.raises(TypeError, match="module-level function"):
        accel.spawn(lambda ctx: 0, 2)
    with pytest.raises(ValueError, match="world_size"):
        accel.spawn(scale_and_sum, 0)


ORPHANING = """
import os, time, accel
def wait(ctx):
    accel.barrier()
    os.write(1, b"started\\n")
    time.sleep(100)
if __name__ == "__main__":
    accel.spawn(wait, 2)
"""


@pytest.mark.slow
def test_spawned_ranks_end_with_their_parent(tmp_path):
    (tmp_path / "main.py").write_text(ORPHANING)
    with subprocess.Popen([sys.executable, tmp_path / "main.py"], stdout=subprocess.PIPE) as parent:
        # A line may start with output from gloo.
        started = (line for line in parent.stdout if line.endswith(b"started\n"))
        assert len(list(itertools.islice(started, 2))) == 2
        parent.kill()
        # The pipe closes only when the ranks, which share it, have ended.
        assert parent.communicate(timeout=20)[0] == b""


@pytest.mark.slow
def test_spawn_without_a_main_guard_fails_rather_than_hangs(tmp_path):
    (tmp_path / "main.py").write_text("import accel\naccel.spawn(print, 1, bytes(1 << 20))")
    errors = run(sys.executable, tmp_path / "main.py", code=1).stderr
    assert "if __name__ == '__main__'" in errors
    assert "rank 0 exited with code 1" in errors


@pytest.mark.distributed(2, init=False)
@on(None)
def test_init_adopts_a_world_whose_ranks_came_from_arguments(rank):
    del os.environ["RANK"], os.environ["LOCAL_RANK"]
    dist.init_process_group("gloo", rank=rank)
    assert (accel.init().local_rank, accel.all_reduce(1)) == [(0, 2), (1, 2)][rank]


@pytest.mark.distributed(2, init=False)
@on(None)
def test_init_takes_a_backend(rank):
    with pytest.raises(
        accel.AccelError, match=r"different backends .*rank 0: 'gloo'; rank 1: None"
    ):
        accel.init(60, backend=None if rank else "gloo")
    for given, right in ((" Gloo ", "gloo"), ("accel", "accel"), ("CPU: gloo,", "cpu:gloo")):
        ctx = accel.init(60, backend=given, device="CPU")
        assert (dist.get_backend(), accel.all_reduce(rank + 1)) == (right, 3)
        assert accel.init(backend=right, device=torch.device("cpu")) is accel.init() is ctx
        with pytest.raises(accel.AccelError, match=f"the world exists, with '{right}'"):
            accel.init(backend="accel" if right == "gloo" else "gloo")
        with pytest.raises(accel.AccelError, match="an earlier init has selected cpu"):
            accel.init(device="cuda")
        accel.shutdown()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"backend": "pigeon"}, ValueError, "has no backend 'pigeon'"),
        ({"backend": ""}, ValueError, "has no backend ''"),
        ({"backend": "cpu:gloo,cuda:pigeon"}, ValueError, "has no backend 'pigeon'"),
        ({"backend": "gloo,gloo"}, ValueError, "write several as in"),
        ({"backend": 3}, TypeError, "backend must be a name"),
        ({"device": "cuda:one"}, ValueError, "'cuda:one' is not a device"),
        ({"device": 1.0}, TypeError, "device must be an index"),
        ({"device": -1}, ValueError, "cannot be negative"),
        ({"device": True}, TypeError, "device must be an index"),
        ({"device": "npu:0"}, accel.PlatformError, "torch_npu is not installed"),
        ({"device": "mps"}, accel.PlatformError, "does not run macOS"),
        ({"device": "gpu"}, ValueError, "'gpu' is not a device type: use one of cpu, cuda"),
    ],
)
def test_a_bad_argument_of_init_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        accel.init(**arguments)
    assert not dist.is_initialized()


@pytest.mark.distributed(2, init=False)
@on("npu-double")
def test_init_takes_a_device(rank):
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "0,1,2,3"
    with pytest.raises(accel.PlatformError, match="no device 4: it has 4"):
        accel.init(device=4)
    for arguments, device, backend in (
        ({"device": 3 - rank}, f"npu:{3 - rank}", "hccl"),
        ({"device": f"NPU: {2 * rank}"}, f"npu:{2 * rank}", "hccl"),
        ({"device": torch.device("npu")}, f"npu:{rank}", "hccl"),
        ({"device": 1}, "npu:1", "gloo"),
        ({"backend": "gloo"}, f"npu:{rank}", "gloo"),
        ({"device": "cpu"}, "cpu", "accel"),
    ):
        ctx = accel.init(60, **arguments)
        assert (str(ctx.device), dist.get_backend()) == (device, backend)
        assert ctx.platform.current_device() == ctx.device
        assert accel.all_reduce(torch.tensor(rank + 1.0, device=ctx.device)).item() == 3
        accel.shutdown()
