"""Tests accel against the real torch-npu wheel, on stubs of the vendor's libraries."""

import json
import sys

import pytest

from support import cann
from support.accelerators import DOUBLES
from support.commands import ROOT, run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def without_cann():
    return cann.without_stubs()


@pytest.fixture(scope="module")
def with_cann(tmp_path_factory):
    return cann.with_stubs(tmp_path_factory.mktemp("cann"))


@pytest.mark.parametrize("settings", [{}, {"HCCL_EXEC_TIMEOUT": "0"}])
def test_accel_uses_only_what_the_wheel_has(with_cann, settings):
    env = with_cann | settings
    done = run(sys.executable, ROOT / "tests/support/npu_wheel_check.py", DOUBLES, env=env)
    assert done.stdout.splitlines() == ["detection", "masks", "names", "attention", "backend"]


def test_without_cann_the_doctor_runs_and_gives_the_cure(without_cann):
    done = run(sys.executable, "-m", "accel", "doctor", "--json", env=without_cann)
    report = json.loads(done.stdout)
    npu = report["platforms"]["npu"]
    assert (report["platform"], report["torch"]["imports"], npu["available"]) == (
        "cpu",
        False,
        False,
    )
    assert "libhccl.so" in npu["reason"]
    assert "set_env.sh" in npu["cure"]
    assert "TORCH_DEVICE_BACKEND_AUTOLOAD=0" in report["problems"][0]["cure"]


def test_after_a_failed_detection_torch_still_works(without_cann):
    program = """
import os, accel
assert not accel.is_torch_npu_available() and "TORCH_DEVICE_BACKEND_AUTOLOAD" not in os.environ
import torch
print(accel.init().platform.name, accel.all_reduce(torch.ones(1)).item())
"""
    assert run(sys.executable, "-c", program, env=without_cann).stdout == "cpu 1.0\n"
