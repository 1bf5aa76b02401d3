"""Tests the platforms "xpu", "mps" and "generic" on stand-ins, and their names on torch's own."""

import ast
import inspect
import json
import os
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import accel
from accel.backends.generic import registered
from accel.backends.xpu import mask
from accel.base import c10d_internals
from accel.testing.conformance import reference
from support import other_devices
from support.accelerators import DOUBLES, needs_doubles
from support.commands import ACCEL, run, torchrun
from support.installs import install_a_vendor
from support.ranks import gathered, on, shared_port

ZE, SELECTOR, HIERARCHY = "ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR", "ZE_FLAT_DEVICE_HIERARCHY"
FOR_CPU = "accel" if c10d_internals.HAS_PYTHON_BACKENDS else "gloo"


def check_sums(rank, device, group=None):
    """Checks accel's sums on `device` and on the CPU, and torch's on the CPU."""
    tensors = reference.random_tensors(5, 2, 300, torch.float32)
    for place in (device, "cpu"):
        total = accel.all_reduce(tensors[rank].to(place), group=group, deterministic=True)
        assert total.device == torch.device(place)
        reference.assert_same_bits(total.cpu(), reference.reduce(tensors, "sum"))
    dist.all_reduce(total := torch.tensor(rank + 1.0), group=group)
    assert total == 3


@needs_doubles
@pytest.mark.distributed(2, init=False)
@on(None)
@pytest.mark.parametrize(
    ("device", "name", "library"), [("intel", "xpu", "xccl"), ("mlu", "generic", "cncl")]
)
def test_a_device_with_a_library_is_chosen_and_serves_cpu_tensors_too(rank, device, name, library):
    other_devices.install(device)
    platform = accel.current_platform()
    assert (platform.name, platform.device_type, platform.device_count()) == (name, device, 8)
    assert accel.select_backend() == f"cpu:{FOR_CPU},{device}:{library}"
    assert not platform.device_module().is_initialized()

    ctx = accel.init(60)
    assert (ctx.device, dist.get_backend()) == (torch.device(device, rank), accel.select_backend())
    stateless = accel.stateless_group("localhost", shared_port(), rank, 2, timeout=60)
    for group in (None, dist.new_group(), stateless):
        check_sums(rank, ctx.device, group)
        assert accel.explain(torch.ones(1, device=ctx.device), group).reducer == library
    accel.destroy_group(stateless)
    accel.shutdown()
    assert (accel.init(60, device=0).device.index, dist.get_backend()) == (0, "gloo")
    check_sums(rank, torch.device(device, 0))


@needs_doubles
@pytest.mark.distributed(2, init=False)
@on(None)
@pytest.mark.parametrize(("device", "name"), [("apple", "mps"), ("bare", "generic")])
@pytest.mark.parametrize("how", ["argument", "variable", "tensor"])
def test_a_device_without_a_library_is_used_only_when_asked_for(rank, device, name, how):
    other_devices.install(device)
    assert accel.current_platform().name == "cpu"
    if how == "variable":
        os.environ["ACCEL_PLATFORM"] = name
    ctx = accel.init(60, device=device if how == "argument" else None)
    assert (ctx.platform.name, dist.get_backend()) == ("cpu" if how == "tensor" else name, "accel")
    tensor = torch.ones(1, device=device)
    check_sums(rank, tensor.device)
    assert "torch has no collective library" in str(accel.explain(tensor))
    group = accel.stateless_group("localhost", shared_port(), rank, 2, "gloo", timeout=60)
    check_sums(rank, tensor.device, group)
    gathered(None)


@needs_doubles
@pytest.mark.distributed(2, init=False)
@on(None)
def test_ranks_under_a_mask_that_accel_does_not_know_do_not_seem_to_share_a_device(rank):
    other_devices.install("mlu")
    registered._MASKS.clear()
    os.environ.update(CN_VISIBLE_DEVICES=str(rank), DOUBLE_UUID="")
    ctx = accel.init(60)
    assert accel.explain(torch.ones(1, device=ctx.device)).reducer == "cncl"
    with pytest.raises(accel.PlatformError, match="no variable that hides mlu devices"):
        ctx.platform.mask_environment([])


@needs_doubles
@pytest.mark.distributed(1, init=False)
@on(None)
def test_an_intel_gpu_that_cannot_tell_its_free_memory_gives_the_other_figures(rank):
    other_devices.install("intel")
    refusal = RuntimeError("The device doesn't support querying the available free memory.")
    torch.intel.mem_get_info = mock.Mock(side_effect=refusal)
    assert accel.current_platform().memory_info() == (61 << 30, None, 0, 0)


@needs_doubles
@pytest.mark.distributed(1, init=False)
@on(None)
def test_a_plugin_for_the_device_type_keeps_the_generic_platform_away(rank):
    class Mlu(accel.Platform):
        name, device_type, dist_backend = "mlu", "mlu", "cncl"

        def unusable_reason(self):
            return "its driver is too old"

    other_devices.install("mlu")
    assert accel.current_platform().name == "generic"
    accel.register_platform("mlu", Mlu)
    assert accel.current_platform().name == "cpu"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["xpu", "mps", "generic"])
def test_a_plugin_may_take_a_new_name_and_wins(tmp_path, name):
    code = f"""import accel
class Vendor(accel.Platform):
    name, device_type, dist_backend = {name!r}, "cpu", "gloo"
    def unusable_reason(self): return None"""
    ask = "print(type(accel.current_platform()).__name__)"
    installed = install_a_vendor(tmp_path, code, f"{name} = vendor:Vendor")
    late = f"{code}\naccel.get_platform({name!r}); accel.register_platform({name!r}, Vendor)"
    for program, env in (("import accel", installed), (late, {})):
        done = run(sys.executable, "-c", f"{program}\n{ask}", env=env)
        assert (done.stdout, done.stderr) == ("Vendor\n", "")


@needs_doubles
@pytest.mark.slow
def test_an_installed_package_is_found_before_torch_is_imported(tmp_path):
    env = other_devices.environment("mlu", tmp_path) | {"CN_VISIBLE_DEVICES": "2,5,9"}
    report = json.loads(run(*ACCEL, "doctor", "--json", env=env).stdout)
    found = report["platforms"][report["platform"]]
    assert (found["device_type"], [d["physical"] for d in found["devices"]]) == ("mlu", [2, 5])
    assert ["device '9' does not exist" in p["problem"] for p in report["problems"]] == [True]


@pytest.mark.slow
def test_a_broken_package_breaks_neither_detection_nor_torch(tmp_path):
    env = other_devices.environment("mlu", tmp_path) | {"PYTHONPATH": str(tmp_path)}
    program = "import accel; print(accel.current_platform().name); import torch; torch.ones(1)"
    done = run(sys.executable, "-c", program, env=env)
    assert (done.stdout, "'torch_other' adds a device to torch, but" in done.stderr) == (
        "cpu\n",
        True,
    )


@pytest.mark.parametrize(
    ("variables", "count", "right"),
    [
        ({}, 3, [0, 1, 2]),
        ({ZE: ""}, 2, [0, 1]),
        ({ZE: "5, 1,1,99"}, 2, [1, 5]),
        ({ZE: "0.1,3"}, 1, [3]),
        ({ZE: "2,0.1,1.0,1.1", HIERARCHY: "COMPOSITE"}, 3, ["0.1", "1.0,1.1", 2]),
        ({ZE: "4,6,7", SELECTOR: "level_zero:2,0"}, 2, [4, 7]),
        ({SELECTOR: "level_zero:3"}, 1, [3]),
        ({ZE: "4", SELECTOR: "level_zero:gpu"}, 1, [4]),
    ],
)
def test_intels_masks(monkeypatch, variables, count, right):
    """The right values follow Level Zero's programming guide, and SYCL's list of variables."""
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert mask.select(count) == right
    for name, value in mask.narrowed(right[-1:]).items():
        monkeypatch.setenv(name, value)
    assert mask.select(1) == right[-1:]
    assert mask.narrowed([])[ZE].isdecimal()


def test_the_reasons_on_a_machine_without_them(machine, monkeypatch):
    reasons = [accel.get_platform(name).unusable_reason() for name in ("xpu", "generic", "mps")]
    assert [type(reason) for reason in reasons] == [str] * 3
    # The real torch.xpu, which finds no device in this build.
    monkeypatch.setattr(torch.version, "xpu", "20250101", raising=False)
    assert "Level Zero driver" in accel.get_platform("xpu").unusable_reason().cure
    machine.set(ZE_AFFINITY_MASK="7")
    assert "under ZE_AFFINITY_MASK='7'" in accel.get_platform("xpu").unusable_reason()
    assert accel.current_platform().name == "cpu"


def test_the_stand_ins_have_only_what_torchs_own_modules_have():
    """accel's tests pass on the stand-ins, so these are all the names and calls that it uses."""
    ours = runpy.run_path(str(DOUBLES / "torch_npu/npu.py"))
    source = (other_devices.FOLDER / "torch_other/modules.py").read_text()
    lists = {
        node.targets[0].id: node.value.value.split()
        for node in ast.parse(source).body
        if isinstance(node, ast.Assign)
    }
    for module, names in ((torch.xpu, lists["XPU"]), (torch.mps, lists["MPS"])):
        for name in set(names) - {"_is_in_bad_fork", "Stream"}:
            inspect.signature(getattr(module, name)).bind(*inspect.signature(ours[name]).parameters)
    for name in ("is_available", "recommended_max_memory", "driver_allocated_memory"):
        inspect.signature(getattr(torch.mps, name)).bind()
    assert callable(torch.mps.current_allocated_memory)

    # Only an XPU build has these classes, but every build has their declarations.
    declared = Path(torch._C.__file__).with_name("_C")
    fields = re.search(
        r"class _XpuDeviceProperties:(.*?)\n\n", (declared / "__init__.pyi").read_text(), re.S
    )
    for name in ("name", "total_memory", "has_fp16", "has_fp64", "uuid"):
        assert f" {name}: " in fields[1]
    creation = inspect.getsource(dist.distributed_c10d)
    creation = creation[creation.index("ProcessGroupXCCL.Options()") :][:1000]
    assert all(f".{name} = " in creation for name in ("global_ranks_in_group", "group_name"))
    assert re.search(r"ProcessGroupXCCL\(\s*[^,]*store,[^,]*rank,[^,]*size,[^,]*options", creation)
    assert dist.Backend.default_device_backend_map["xpu"] == accel.get_platform("xpu").dist_backend


MACOS = """
import importlib, os, pkgutil, resource, select, signal, socket, sys
import psutil, pytest, triton, torch, torch.distributed as dist
import accel.tensors.float_mode  # on macOS, it reads a symbol that only macOS has
LINUX_ONLY = {
    os: "sched_getaffinity sched_setaffinity memfd_create MFD_CLOEXEC pidfd_open eventfd pipe2"
    " posix_fallocate O_PATH O_TMPFILE waitid",
    socket: "TCP_KEEPIDLE TCP_INFO SO_PEERCRED TCP_USER_TIMEOUT",
    select: "epoll", signal: "pidfd_send_signal SIGRTMIN sigtimedwait", resource: "prlimit",
}
for module, names in LINUX_ONLY.items():
    for name in names.split():
        vars(module).pop(name, None)
sys.platform, sys.modules["accel.backends.cpu._native"] = "darwin", None
import accel
from accel.base import host
host.ROOT = host.ROOT / "nonexistent"
NEED_THE_EXTENSION = ("shm.", "kernels.native_", "p2p.local", "p2p.mixed", "_native", "startup")
for found in pkgutil.walk_packages(accel.__path__, "accel."):
    if not any(part in found.name for part in (*NEED_THE_EXTENSION, "__main__")):
        importlib.import_module(found.name)
ctx = accel.init()
total = torch.full((100_000,), ctx.rank + 1.0)
dist.all_reduce(total)
dist.send(total, 1) if ctx.rank == 0 else dist.recv(total, 0)
with accel.main_process_first(local=True):
    memory = ctx.platform.memory_info()
assert 0 < memory.allocated < memory.total >= memory.free > 0 < len(ctx.platform.nearby_cpus())
assert not any(isinstance(text, accel.Problem) for text in ctx.platform.details().values())
# The ranks share the output, so each writes its text in one piece.
print(f"{ctx.platform.name} {accel.explain(total).reducer} {accel.all_reduce(total)[-1].item()};")
"""


@pytest.mark.slow
@pytest.mark.imports("psutil")
@pytest.mark.imports("triton")
def test_a_job_runs_over_gloo_without_what_only_linux_has(tmp_path, monkeypatch):
    (tmp_path / "macos.py").write_text(MACOS)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")  # macOS calls it lo0
    done = torchrun(2, tmp_path / "macos.py")
    assert done.stdout.count("cpu gloo 6.0;") == 2
    assert "not shared memory" not in done.stderr
