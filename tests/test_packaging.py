"""Tests each way to install accel, by building it afresh and running it outside the checkout."""

import json
import zipfile

import pytest

from support.commands import ROOT, run
from support.installs import copy_repository, install

pytestmark = pytest.mark.slow


def bench(programs):
    command = [programs / "accel", "bench", "--sizes", "1M", "--rounds", "1", "--json"]
    done = run(*command, cwd=programs)
    return json.loads(done.stdout)["results"][0]["reducer"], done.stderr


def test_a_wheel_built_from_the_source_archive(wheel, installed):
    assert "accel/py.typed" in zipfile.ZipFile(wheel).namelist()
    assert bench(installed)[0] == "shm"
    # The README has users run this in the checkout, where the source folder is also named accel.
    assert "Self-test passed" in run(installed / "accel", "doctor", "--check", cwd=ROOT).stdout


def test_an_install_from_a_git_url(tmp_path):
    assert bench(install(f"git+{copy_repository(tmp_path).as_uri()}", tmp_path))[0] == "shm"


def test_an_install_without_a_compiler_says_so_once_and_uses_gloo(tmp_path):
    no_compiler = {"CC": "no-such-compiler", "CXX": "no-such-compiler"}
    reducer, messages = bench(install(copy_repository(tmp_path), tmp_path, no_compiler))
    assert reducer == "gloo"
    assert messages.count("C++ extension is not available") == 1
