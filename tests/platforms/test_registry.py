"""Tests the registry of platforms, and dispatch to a third party's reducers."""

import os

import pytest
import torch

import accel
from accel.platforms import registry
from support.ranks import on


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(registry, "_loaded", {})


class TinyOnly(accel.Reducer):
    name = "tiny"
    closed = False

    def declines(self, call):
        return "too large" if call.numel > 4 else None

    def all_reduce(self, call, source, out):
        out.copy_(source)
        torch.distributed.all_reduce(out)

    def close(self):
        TinyOnly.closed = True


class Toy(accel.Platform):
    name, device_type, dist_backend = "toy", "cpu", "gloo"
    reason = None

    def unusable_reason(self):
        return self.reason

    def set_device(self, index):
        return torch.device("cpu")

    def reducers(self, group):
        return [TinyOnly()]


def test_the_cpu_is_the_default():
    platform = accel.current_platform()
    assert platform is accel.get_platform("CPU")
    assert (platform.name, platform.device_type, platform.dist_backend) == ("cpu", "cpu", "gloo")
    with pytest.raises(accel.PlatformError, match=r"unknown platform 'tpu'.* cpu"):
        accel.get_platform("tpu")


@pytest.mark.parametrize("target", [Toy, "test_registry:Toy"])
def test_a_registered_platform_comes_first_unless_overridden(monkeypatch, target):
    accel.register_platform("toy", target)
    assert isinstance(accel.current_platform(), Toy)
    monkeypatch.setenv("ACCEL_PLATFORM", "Cpu")
    assert accel.current_platform().name == "cpu"


@pytest.mark.parametrize(
    ("target", "reason"), [(Toy, "no card"), ("no_such_module:Toy", "no_such_module")]
)
def test_an_unusable_platform_is_passed_over_unless_forced(monkeypatch, target, reason):
    monkeypatch.setattr(Toy, "reason", "no card")
    accel.register_platform("toy", target)
    assert accel.current_platform().name == "cpu"
    monkeypatch.setenv("ACCEL_PLATFORM", "toy")
    with pytest.raises(accel.PlatformError, match=reason):
        accel.current_platform()


def test_bad_registrations_are_refused():
    with pytest.raises(accel.PlatformError, match="already registered"):
        accel.register_platform("cpu", Toy)
    with pytest.raises(TypeError, match="module:Class"):
        accel.register_platform("toy", "toy")
    accel.register_platform("other", Toy)
    with pytest.raises(accel.PlatformError, match="whose name is 'other'"):
        accel.get_platform("other")


@pytest.mark.distributed(2, init=False)
@on(None)
def test_calls_are_routed_through_a_platforms_reducers(rank):
    accel.register_platform("toy", Toy)
    assert accel.init(timeout=60).platform.name == "toy"
    assert accel.explain(torch.ones(4)).reducer == "tiny"
    assert accel.all_reduce(torch.full((4,), rank + 1.0)).tolist() == [3] * 4
    with pytest.raises(accel.PlatformError, match="tiny: too large"):
        accel.all_reduce(torch.ones(5))
    accel.shutdown()
    assert TinyOnly.closed


@pytest.mark.parametrize(
    ("installed", "wanted", "right"),
    [
        ("2.10.0+cpu", "2.9", True),
        ("2.9.0+cu128", "2.9.0", True),
        ("2.9.0.dev20250801+rocm6.4", "2.9.0.dev", True),
        ("2.9.0a0+git1234abc", "2.9.0.dev", True),
        ("2.9.0.dev20250801", "2.9.0", False),
        ("2.8.1", "2.9.0.dev", False),
    ],
)
def test_torch_versions_compare_as_in_pip(monkeypatch, installed, wanted, right):
    monkeypatch.setattr(torch.version, "__version__", installed)
    assert accel.is_torch_equal_or_newer(wanted) is right


@pytest.mark.parametrize(("version", "error"), [(2.10, TypeError), ("latest", ValueError)])
def test_a_bad_version_is_named(version, error):
    with pytest.raises(error, match=repr(version)):
        accel.is_torch_equal_or_newer(version)


def test_the_cpu_describes_itself():
    cpu = accel.get_platform("cpu")
    assert (cpu.is_cpu(), cpu.is_cuda_alike(), cpu.device_count()) == (True, False, 1)
    assert cpu.get_device_architecture() == os.uname().machine
    assert cpu.get_device_total_memory() > 1 << 28
    assert (cpu.get_device_capability(), cpu.has_device_capability(50)) == (None, False)
    assert cpu.set_device(5) == torch.device("cpu")
