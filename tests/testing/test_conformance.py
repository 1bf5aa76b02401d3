"""Tests `accel conformance`, run from the installed wheel."""

import os
import re
import subprocess
from xml.etree import ElementTree

import pytest

from support import other_devices
from support.accelerators import DOUBLES, WITH_GPU, needs_doubles, needs_gpu
from support.commands import ROOT, run
from support.installs import WRONG_MEAN, install_a_vendor
from support.projects import read_junit

pytestmark = pytest.mark.slow


@pytest.fixture
def conform(installed, tmp_path):
    def conform(*options, **how):
        """Runs the suite. Returns the table's rows by first cell, the report, and JUnit's cases."""
        done = run(installed / "accel", "conformance", *options, cwd=tmp_path, **how)
        text = (tmp_path / "accel-conformance/report.md").read_text()
        assert text in done.stdout
        rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
        cases = read_junit(tmp_path / "accel-conformance/junit.xml")
        return {row[0]: row[1:] for row in rows if row}, text, cases

    return conform


def test_the_cpu_passes_whatever_project_the_user_is_in(conform, tmp_path):
    (tmp_path / "conftest.py").write_text("1 / 0")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option")
    rows, text, cases = conform("-n", "5", env={"PYTEST_ADDOPTS": "--no-such-option"})
    assert (rows["platform"], rows["Check"]) == (["cpu"], ["1 rank", "5 ranks", "Reducers"])
    assert rows["numerics: the canonical bits, mean"] == ["", "passed", "shm"]
    skipped = {name.partition(":")[0] for name, row in rows.items() if "skipped" in row}
    # The CPU has no quick-reduce, no graphs, and no variable that masks devices.
    assert skipped == {"quick-reduce", "graphs", "platform", "device-layer"}
    assert rows["attention: every backend, bfloat16"] == ["passed", "", "flash, math"]
    passed = sum(case.outcome == "passed" for case in cases.values())
    assert f"**Passed on cpu**: {passed} passed, {len(cases) - passed} skipped." in text
    suite = ElementTree.parse(tmp_path / "accel-conformance/junit.xml").find("testsuite")
    machine = {entry.get("name"): [entry.get("value")] for entry in suite.find("properties")}
    assert all(machine[name] == rows[name] for name in ("platform", "devices", "torch"))


def test_the_toy_passes(conform, toy):
    rows, text, _ = conform("--platform", "toy", "-n", "3", env={"PYTHONPATH": str(toy)})
    assert rows["devices"] == ["2 x Toy 1000, toy1, 1 GiB"]
    assert rows["platform: a mask hides devices"][0] == "passed"
    assert rows["collectives: all reduce, mean"] == ["", "passed", "gloo, host"]
    assert "From 3 ranks up, ranks shared devices." in text


def test_a_planted_wrong_mean_fails(conform, tmp_path):
    env = install_a_vendor(tmp_path, WRONG_MEAN, "vendor = vendor:Vendor")
    rows, text, cases = conform("-n", "2", "-k", "all_reduce or canonical", env=env, code=1)
    assert {name for name, row in rows.items() if "FAILED" in row} == {
        "collectives: all reduce, mean",
        "collectives: all reduce in place, mean",
        "numerics: the canonical bits, mean",
    }
    assert rows["collectives: all reduce, mean"] == ["FAILED", "wrong"]
    assert 'Only the checks that match "all_reduce or canonical" were run.' in text
    assert re.search(r"- FAILED .*ranks 0, 1 failed.*float32 values are off", text)
    assert "**FAILED on vendor**" in text
    assert sum(case.outcome == "failure" for case in cases.values()) == 3


SUBTLE = """
import accel, torch
class Subtle(accel.Reducer):
    name = "subtle"
    def __init__(self, right): self.right = right
    def all_reduce(self, call, source, out):
        self.right.all_reduce(call, source, out)
        if call.dtype == torch.float16: out[1 << 20 :] = 0
        if call.dtype == torch.float64: out.masked_fill_(out.isinf(), 0)
class Vendor(accel.Platform):
    name, device_type, dist_backend = "vendor", "cpu", "gloo"
    def unusable_reason(self): return None
    def details(self): __import__("os").abort()
    def reducers(self, group): return [Subtle((usual := super().reducers(group))[-1]), *usual]
"""


def test_a_lost_tail_a_lost_infinity_and_a_crash_are_reported(conform, tmp_path):
    env = install_a_vendor(tmp_path, SUBTLE, "vendor = vendor:Vendor")
    only = "(large and float16) or (all_reduce and sum) or names"
    rows, text, _ = conform("-n", "2", "-k", only, env=env, code=1)
    assert {name for name, row in rows.items() if "FAILED" in row} == {
        "platform: torch knows its names",
        "collectives: all reduce, sum",
        "collectives: large tensors, float16",
    }
    assert rows["devices"] == ["unknown: it was killed: Aborted"]
    assert "**gloo reduced nothing**" in text


WRONG_LAYERS = """
import accel, torch
class NeverCausal(accel.AttentionBackend):
    name = "never-causal"
    def run(self, call):
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(call.q, call.k, call.v, enable_gqa=True)
class Vendor(accel.Platform):
    name, device_type, dist_backend = "vendor", "cpu", "gloo"
    def unusable_reason(self): return None
    def attention_backends(self): return [*super().attention_backends(), NeverCausal()]
    def add_rms_norm(self, total, norm):
        return tuple(t.roll(1, 0) for t in super().add_rms_norm(total, norm))
"""


def test_a_wrong_attention_backend_that_is_never_chosen_and_a_wrong_norm_fail(conform, tmp_path):
    env = install_a_vendor(tmp_path, WRONG_LAYERS, "vendor = vendor:Vendor")
    env["ACCEL_CPU_TRANSPORT"] = "gloo"
    only = "(attention and not float) or bfloat16 and backend or fusion"
    rows, text, _ = conform("-n", "2", "-k", only, env=env, code=1)
    assert {name for name, row in rows.items() if "FAILED" in row} == {
        "attention: every backend, bfloat16",
        "attention: gradients",
        "fusion: the fused norm",
    }
    assert "never-causal, gradient of q" in text


@needs_doubles
def test_the_stand_in_device_passes(conform):
    env = {"PYTHONPATH": str(DOUBLES), "DOUBLE_NPUS": "2"}
    rows, text, _ = conform(
        "-n", "2,3", "-k", "((platform or layer) and not mask) or subgroup or asks", env=env
    )
    assert rows["collectives: a subgroup"] == ["", "passed", "passed", "2: hccl; 3: host"]
    assert "**Passed on npu**: 17 passed. " in text


@needs_doubles
@pytest.mark.parametrize(
    ("device", "platform", "library"), [("intel", "xpu", "xccl"), ("mlu", "generic", "cncl")]
)
def test_the_stand_ins_for_more_vendors_pass(conform, tmp_path, device, platform, library):
    env = other_devices.environment(device, tmp_path) | {"DOUBLE_NPUS": "2"}
    # The other checks run the same code as on the stand-in for Ascend, and take a minute more.
    some = "device_layer or (platform and not mask) or (all_reduce and mean) or subgroup"
    rows, text, _ = conform("-n", "2", *["-k", some] * (not os.environ.get("TESTS_FULL")), env=env)
    assert f"**Passed on {platform}**" in text
    assert rows["collectives: all reduce, mean"][-2:] == ["passed", f"{library}, host"]
    checks = [row for name, row in rows.items() if name.startswith("device-layer:")]
    assert ["passed" in row for row in checks] == [True] * 6


def test_a_run_that_is_stopped_does_not_look_like_a_pass(installed, tmp_path):
    command = [installed / "accel", "conformance", "--out", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=installed) as process:
        assert process.stdout.read(1) == b"."
        process.terminate()
        process.communicate(timeout=120)
    assert process.returncode == 1
    assert re.search(r"INCOMPLETE on cpu.* not run", (tmp_path / "report.md").read_text())
    assert read_junit(tmp_path / "junit.xml")["the run is complete"].outcome == "error"


INTERPRETED = """
import os, accel
class Vendor(accel.Platform):
    name, device_type, dist_backend = "vendor", "cpu", "gloo"
    def unusable_reason(self): return None
    def reducers(self, group):
        from support import interpreted
        interpreted.install()
        interpreted.defect = os.environ["DEFECT"]
        return interpreted.Platform().reducers(group)
"""


@pytest.mark.parametrize(
    ("defect", "outcome"), [("refuses to map", "FAILED"), ("has no peer access", "skipped")]
)
def test_quick_reduce_that_is_offered_must_not_fall_back(conform, tmp_path, defect, outcome):
    pytest.importorskip("triton")
    install_a_vendor(tmp_path, INTERPRETED, "vendor = vendor:Vendor")
    env = {"PYTHONPATH": f"{tmp_path}:{ROOT / 'tests'}", "DEFECT": defect}
    options = "-n", "2", "-k", "many_calls or barrier"
    rows, _, _ = conform(*options, env=env, code=int(outcome == "FAILED"))
    assert rows["quick-reduce: many calls of changing size"][0] == outcome


@needs_gpu
@pytest.mark.first
def test_the_gpu_passes(conform):
    # It compiles most of the kernels, while the other tests take turns on the GPU and the cores.
    rows, _, cases = conform("--platform", "cuda", "-n", "3", env=WITH_GPU, seconds=900)
    assert {case.outcome for case in cases.values()} == {"passed"}
    assert rows["collectives: all reduce, sum"][-1] == "nccl, ordered"
    assert rows["quick-reduce: many calls of changing size"][-1] == "quick-reduce"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--platform", "npu"], "platform 'npu' is unusable"),
        (["--out", "file/reports"], "cannot write the reports to file/reports"),
        (["-k", "no_such_check"], "no check has run"),
    ],
)
def test_a_run_that_checks_nothing_fails_and_leaves_no_report(installed, tmp_path, options, words):
    (tmp_path / "file").touch()
    done = run(installed / "accel", "conformance", *options, cwd=tmp_path, code=1)
    assert words in done.stderr
    assert not list(tmp_path.glob("**/report.md"))
