"""Installs accel as users do: built afresh, into an environment that borrows this one's torch."""

import shutil
import subprocess
import sys

import pytest

from support.commands import ROOT, run

PIP = ["-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]


def copy_repository(folder):
    """A git repository of the working tree as it is, without its build products."""
    if subprocess.run(["git", "-C", ROOT, "rev-parse"], capture_output=True).returncode:
        pytest.skip("needs a git checkout")
    listing = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    copy = folder / "repository"
    for name in listing.stdout.splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "test"]):
        run("git", *command, cwd=copy)
    return copy


def build_wheel(folder):
    """From the source archive."""
    repository = copy_repository(folder)
    make_archive = "from setuptools import build_meta; build_meta.build_sdist('dist')"
    run(sys.executable, "-c", make_archive, cwd=repository)
    run(sys.executable, *PIP, "wheel", *OFFLINE, "-w", folder, *repository.glob("dist/*.tar.gz"))
    (wheel,) = folder.glob("accel_hal-*-cp310-abi3-*.whl")
    return wheel


def install(requirement, folder, env=None):
    """Returns the new environment's `bin`."""
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    (site,) = folder.glob("venv/lib/python*/site-packages")
    # Plain paths, so this environment's own editable install is not run.
    borrowed = [entry for entry in sys.path if entry.endswith("-packages")]
    (site / "borrowed.pth").write_text("\n".join(borrowed))
    python = folder / "venv/bin/python"
    run(python, *PIP, "install", "--ignore-installed", *OFFLINE, requirement, env=env)

    installed = {path.name.split("-")[0] for path in site.iterdir()}
    assert installed == {"accel", "accel_hal", "borrowed.pth"}
    for package, source in ((site / "accel", "accel"), (site / "accel/backends", "backends")):
        for path in (ROOT / source).rglob("*.py"):
            assert (package / path.relative_to(ROOT / source)).exists()
    where = run(python, "-c", "import accel; print(accel.__file__)", cwd=folder).stdout
    assert where.startswith(str(site))

    return python.parent


def install_the_toy(folder):
    """Returns where it is, for PYTHONPATH."""
    shutil.copytree(ROOT / "examples/toy_vendor", folder / "source")
    run(sys.executable, *PIP, "install", *OFFLINE, "-t", folder / "site", folder / "source")
    return folder / "site"


def install_a_vendor(folder, code, entry_points):
    """A package `vendor`. Returns the variables that make it found."""
    (folder / "vendor.py").write_text(code)
    (folder / "vendor-1.dist-info").mkdir()
    (folder / "vendor-1.dist-info/METADATA").write_text("Name: vendor\nVersion: 1")
    entries = f"[accel.platforms]\n{entry_points}"
    (folder / "vendor-1.dist-info/entry_points.txt").write_text(entries)
    return {"PYTHONPATH": str(folder)}


WRONG_MEAN = """
import accel, torch
class Wrong(accel.Reducer):
    name = "wrong"
    def declines(self, call):
        return None if call.op is accel.ReduceOp.MEAN else "only MEAN"
    def all_reduce(self, call, source, out):
        torch.distributed.all_reduce(out.copy_(source))
class Vendor(accel.Platform):
    name, device_type, dist_backend = "vendor", "cpu", "gloo"
    def unusable_reason(self): return None
    def reducers(self, group): return [Wrong(), *super().reducers(group)]
"""
