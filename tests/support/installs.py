"""Installs accel as users do: built afresh, into an environment that borrows this one's torch."""

import shutil
import subprocess
import sys

from support.commands import ROOT, missing, run

PIP = ["-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]


def copy_repository(folder):
    """Copies the working tree, without build products, into a new git repository."""
    if subprocess.run(["git", "-C", ROOT, "rev-parse"], capture_output=True).returncode:
        missing("a git checkout")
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
    """Builds the source archive, and then a wheel from that archive. Returns the wheel's path."""
    repository = copy_repository(folder)
    make_archive = "from setuptools import build_meta; build_meta.build_sdist('dist')"
    run(sys.executable, "-c", make_archive, cwd=repository)
    run(sys.executable, *PIP, "wheel", *OFFLINE, "-w", folder, *repository.glob("dist/*.tar.gz"))
    (wheel,) = folder.glob("accel_hal-*-cp310-abi3-*.whl")
    return wheel


def install(requirement, folder, env=None):
    """Installs accel into a new virtual environment, and returns that environment's `bin`."""
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    (site,) = folder.glob("venv/lib/python*/site-packages")
    # Adding these as plain paths skips their .pth files, and so this checkout's editable install.
    borrowed = [entry for entry in sys.path if entry.endswith("-packages")]
    borrowed += ["import fast_imports"] * ("fast_imports" in sys.modules)  # see .ci/run
    (site / "borrowed.pth").write_text("\n".join(borrowed))
    python = folder / "venv/bin/python"
    run(python, *PIP, "install", "--ignore-installed", *OFFLINE, requirement, env=env)

    installed = {path.name.split("-")[0] for path in site.iterdir()}
    assert installed == {"accel", "accel_hal", "borrowed.pth"}
    assert not (site / "accel/backends/cpu/csrc").exists()
    for package, source in ((site / "accel", "accel"), (site / "accel/backends", "backends")):
        for path in (ROOT / source).rglob("*.py"):
            assert (package / path.relative_to(ROOT / source)).exists()
    where = run(python, "-c", "import accel; print(accel.__file__)", cwd=folder).stdout
    assert where.startswith(str(site))

    return python.parent


def install_the_toy(folder):
    """Installs examples/toy_vendor, and returns the folder to put on PYTHONPATH."""
    shutil.copytree(ROOT / "examples/toy_vendor", folder / "source")
    run(sys.executable, *PIP, "install", *OFFLINE, "-t", folder / "site", folder / "source")
    return folder / "site"


def install_a_vendor(folder, code, entry_points):
    """Writes a plugin package named `vendor`. Returns the variables that let accel find it."""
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
