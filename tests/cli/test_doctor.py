"""Tests `accel doctor` on healthy and broken installations."""

import json
import sys

import pytest

from accel.backends.gpu.common import triton_support
from accel.cli import doctor, main
from support.accelerators import DOUBLES, WITH_GPU, needs_doubles, needs_gpu
from support.commands import run, torchrun
from support.machines import Card

DOCTOR = [sys.executable, "-m", "accel", "doctor"]


def examine(*options, **keywords):
    """Runs `accel doctor --json` in a subprocess, and returns the parsed report."""
    return json.loads(run(*DOCTOR, "--json", *options, **keywords).stdout)


@pytest.fixture
def here(monkeypatch, capsys):
    """Returns a function that runs `accel doctor` in this process, and returns its output.

    The doctor's trial import of torch in a child process is skipped, to save time.
    """
    monkeypatch.setattr(doctor, "_IMPORT_TORCH", "")

    def output(*options):
        assert main(["doctor", *options]) == 0
        return capsys.readouterr().out

    return output


def test_a_healthy_cpu_host(machine, here):
    report = json.loads(here("--json"))
    assert (report["platform"], report["problems"]) == ("cpu", [])
    states = {name: (p["available"], bool(p["reason"])) for name, p in report["platforms"].items()}
    others = "cuda", "rocm", "npu", "xpu", "generic", "mps"
    assert states == dict.fromkeys(others, (False, True)) | {"cpu": (True, False)}
    assert report["platforms"]["cpu"]["details"]["instruction set"] in (
        "avx512",
        "avx2",
        "portable",
    )
    assert "No problems found" in here()


@pytest.mark.parametrize(
    ("version", "is_newer"),
    [("2.9.1+cpu", False), ("2.16.3", False), ("2.17.0a0+git12", True), ("3.0.0.dev1", True)],
)
def test_a_torch_that_is_newer_than_any_tested_is_noted(
    machine, here, monkeypatch, version, is_newer
):
    monkeypatch.setattr("torch.version.__version__", version)
    assert (f"torch {version} is newer than 2.16" in here()) == is_newer


def test_devices_masks_versions_and_the_launcher_are_shown(machine, here):
    machine.build(cuda="12.8")
    machine.install_nvidia(Card("a"), Card("b"))
    machine.set(CUDA_VISIBLE_DEVICES="1", PMI_RANK="1", PMI_SIZE="4", ACCEL_CPU_ISA="portable")
    text = here()
    for line in (
        "Platform: cuda",
        "Launcher: mpich, rank 1 of 4",
        "Settings: ACCEL_CPU_ISA='portable'",
        "torch's CUDA: 12.8; driver: 580.1; driver's CUDA: 13.0",
        "CUDA_VISIBLE_DEVICES='1'",
        "device 0 (physical 1): NVIDIA H100, sm_90, 80.0 GiB, float8_e4m3fn",
    ):
        assert line in text
    (device,) = json.loads(here("--json"))["platforms"]["cuda"]["devices"]
    assert (device["physical"], device["capability"]) == (1, [9, 0])


def test_attention_backends_are_listed_and_a_forced_one_is_checked(machine, here, monkeypatch):
    machine.build(cuda="12.8")
    machine.install_nvidia(Card("a"))
    machine.set(ACCEL_ATTENTION_BACKEND="triton")
    monkeypatch.setattr(triton_support, "missing_reason", lambda: "no Triton")
    lines = here().splitlines()
    listed = "triton (no Triton), flashinfer (FlashInfer is not installed), cudnn, flash, efficient"
    assert f"    attention: {listed}, math" in lines
    assert "    attention: flash, math" in lines
    assert lines[-2:] == [
        "  - ACCEL_ATTENTION_BACKEND=triton: no Triton",
        "    Cure: Unset it, or use one of cudnn, flash, efficient, math.",
    ]


def test_each_problem_is_listed_once_with_its_cure(machine, here):
    machine.build(cuda="13.0")
    machine.install_nvidia(Card("a"))
    machine.set(CUDA_VISIBLE_DEVICES="1", ACCEL_PLATFORM="cuda", RANK="x")
    machine.set(ACCEL_CPU_TRANSPORT="rdma", ACCEL_CHECK="1")
    report = json.loads(here("--json"))
    assert (report["platform"], report["launcher"]) == (None, None)
    problems = "\n".join(entry["problem"] for entry in report["problems"])
    assert len(report["problems"]) == 4
    for words in ("masked by", "RANK='x'", "'rdma' is not valid", "ACCEL_CHECK is not a setting"):
        assert words in problems
    assert here().count("Cure: ") == 4
    assert "Cure: Unset CUDA_VISIBLE_DEVICES" in here()


@pytest.mark.parametrize(
    ("code", "error"),
    [("raise ImportError('libcudnn.so.9')", "libcudnn.so.9"), ("import os; os.abort()", "Abort")],
)
def test_it_runs_where_torch_cannot_be_imported(tmp_path, code, error):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text(code)
    (tmp_path / "torch/version.py").write_text("__version__ = '2.9.1'\ncuda = hip = None")
    report = examine("--check", env={"PYTHONPATH": str(tmp_path)}, code=1, cwd=tmp_path)
    assert (report["torch"]["version"], report["torch"]["imports"]) == ("2.9.1", False)
    assert error in report["problems"][0]["problem"]
    assert report["platforms"]["cpu"]["details"]["extension"] == "loaded"
    assert not report["check"]["passed"]


@pytest.mark.slow
@needs_doubles
def test_the_check_passes_on_an_accelerator():
    output = run(*DOCTOR, "--check", env={"PYTHONPATH": str(DOUBLES), "DOUBLE_NPUS": "2"}).stdout
    assert "device 1: Ascend910B3, 61.0 GiB" in output
    assert "passed: all results were right on 2 ranks (npu, through hccl, host)" in output


@needs_gpu
def test_the_check_passes_on_the_gpu():
    report = examine("--check", env=WITH_GPU)
    assert (report["platform"], report["problems"], report["check"]["passed"]) == ("cuda", [], True)


@pytest.mark.slow
def test_under_a_launcher_the_check_uses_its_ranks():
    output = torchrun(2, "-m", "accel", "doctor", "--check").stdout
    assert output.count("were right on 2 ranks (cpu, through shm)") == 2
    assert "Launcher: torchrun, rank 1 of 2" in output


def test_it_runs_where_a_vendors_package_crashes(tmp_path):
    (tmp_path / "torch_npu.py").write_text("import os; os.abort()")
    program = "from accel.cli import doctor, main; doctor._IMPORT_TORCH = ''; main(['doctor'])"
    text = run(
        sys.executable, "-c", program, env={"PYTHONPATH": str(tmp_path)}, cwd=tmp_path
    ).stdout
    assert "Platform: cpu" in text
    assert "- detecting npu fails: it was killed: Abort" in text


def test_a_probe_that_fails_is_a_problem(machine, here, caplog):
    machine.build(cuda="13.0")
    machine.install_nvidia(Card("a", mig=True))
    machine.torch_sees = "it did not end"
    assert "  - torch could not list the GPUs: it did not end" in here()
    assert "passes over the platform 'cuda'" in caplog.text


@needs_doubles
@pytest.mark.slow
def test_a_masks_missing_npu_is_named():
    env = {"PYTHONPATH": str(DOUBLES), "DOUBLE_NPUS": "4", "ASCEND_RT_VISIBLE_DEVICES": "0,1,3,4"}
    (found,) = examine(env=env)["problems"]
    assert "only 3 of the 4 devices that it lists: device '4' does not exist" in found["problem"]
