"""Tests platforms that vendors ship as separate packages, such as examples/toy_vendor."""

import json
import sys

import pytest
import torch

import accel
from accel.platforms import registry
from accel.testing.conformance import reference
from support.commands import ROOT, run
from support.installs import WRONG_MEAN, install_a_vendor
from support.ranks import on

pytestmark = pytest.mark.slow

TOY = ROOT / "examples/toy_vendor"
DOCTOR = [sys.executable, "-m", "accel", "doctor", "--json"]


def test_the_toy_is_short_and_is_the_example_in_the_docs():
    sources = [(TOY / name).read_text() for name in ("accel_toy.py", "pyproject.toml")]
    assert sum(source.count("\n") for source in sources) < 40
    manual = (ROOT / "docs/vendors.md").read_text()
    assert [source in manual for source in sources] == [True, True]


def reduce_on_the_toy(rank, site):
    """Checks the toy platform in the folder `site`. Returns its float32 and float64 reducers."""
    sys.path.append(site)
    registry._plugins.cache_clear()
    assert accel.init(timeout=60).platform.get_device_name(1) == "Toy 1000"
    for seed, dtype in enumerate(reference.DTYPES):
        tensors = reference.random_tensors(seed, 3, 500, dtype)
        for op in reference.ops_for(dtype):
            reference.assert_within_rounding(accel.all_reduce(tensors[rank], op), tensors, op)
            exact = accel.all_reduce(tensors[rank], op, deterministic=True)
            reference.assert_same_bits(exact, reference.reduce(tensors, op))
    group = accel.stateless_group("localhost", accel.find_available_port(), 0, 1)
    assert accel.all_reduce(rank, group=group) == rank
    return [accel.explain(torch.ones(1, dtype=d)).reducer for d in (torch.float32, torch.float64)]


@pytest.mark.distributed(3, init=False)
@on(None)
def test_the_toy_is_detected_and_reduces(rank, toy):
    assert reduce_on_the_toy(rank, str(toy)) == ["gloo", "host"]


def test_the_doctor_gives_the_toys_cure(toy):
    done = run(*DOCTOR, env={"PYTHONPATH": str(toy), "TOY_VISIBLE_DEVICES": ""})
    report = json.loads(done.stdout)
    assert (report["platform"], report["platforms"]["toy"]["available"]) == ("cpu", False)
    assert {"problem": "every toy is masked", "cure": "Unset TOY_VISIBLE_DEVICES."} in report[
        "problems"
    ]


def test_the_doctors_check_fails_for_a_vendor_with_a_wrong_mean(tmp_path):
    env = install_a_vendor(tmp_path, WRONG_MEAN, "vendor = vendor:Vendor")
    check = json.loads(run(*DOCTOR, "--check", env=env, code=1).stdout)["check"]
    assert "MEAN of 7 torch.float32 values on wrong gave a wrong result" in check["summary"]


BROKEN = """
import accel
class Crashes(accel.Platform):
    name, device_type, dist_backend = "crashes", "cpu", "gloo"
    def unusable_reason(self): raise OSError("libvendor.so")
class Incomplete(accel.Platform):
    name = "incomplete"
    def unusable_reason(self): return None
"""


def test_broken_plugins_are_reported_once_and_break_nothing_else(tmp_path, toy):
    entries = {
        "absent = no_such_module:Vendor": "no_such_module",
        "crashes = vendor:Crashes": "libvendor.so",
        "incomplete = vendor:Incomplete": "does not set device_type",
        "cpu = vendor:Crashes": "the platform name 'cpu' is taken",
    }
    env = install_a_vendor(tmp_path, BROKEN, "\n".join(entries))
    env["PYTHONPATH"] += f":{toy}"
    done = run(*DOCTOR, env=env)
    report = json.loads(done.stdout)
    assert (report["platform"], report["platforms"]["cpu"]["available"]) == ("toy", True)
    for words in entries.values():
        assert sum(words in line for line in done.stderr.splitlines()) == 1
        assert sum(words in entry["problem"] for entry in report["problems"]) == 1


def test_damaged_metadata_breaks_nothing_else(tmp_path):
    program = "import accel; print(accel.current_platform().name)"
    done = run(sys.executable, "-c", program, env=install_a_vendor(tmp_path, "", "no equals sign"))
    assert done.stdout == "cpu\n"
    assert "entry points cannot be read" in done.stderr
