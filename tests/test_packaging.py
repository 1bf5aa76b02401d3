"""What users install: each way is built afresh and run from outside the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from commands import ROOT, run

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]


@pytest.fixture
def repository(tmp_path):
    """A git repository of the working tree as it is, without its build products."""
    if subprocess.run(["git", "-C", ROOT, "rev-parse"], capture_output=True).returncode:
        pytest.skip("needs a git checkout")
    listing = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    copy = tmp_path / "repository"
    for name in listing.stdout.splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "test"]):
        run("git", *command, cwd=copy)
    return copy


def install_and_bench(requirement, folder, env=None):
    """Installs into a new environment that borrows this one's torch, and runs `accel bench`."""
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    (site,) = folder.glob("venv/lib/python*/site-packages")
    # A plain path, so this environment's own editable install is not run.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = folder / "venv/bin/python"
    run(python, *PIP[1:], "install", "--ignore-installed", *OFFLINE, requirement, env=env)

    installed = {path.name.split("-")[0] for path in site.iterdir()}
    assert installed == {"accel", "accel_hal", "borrowed.pth"}
    for package, source in ((site / "accel", "accel"), (site / "accel/backends", "backends")):
        for path in (ROOT / source).rglob("*.py"):
            assert (package / path.relative_to(ROOT / source)).exists()
    where = run(python, "-c", "import accel; print(accel.__file__)", cwd=folder).stdout
    assert where.startswith(str(site))

    command = [folder / "venv/bin/accel", "bench", "--sizes", "1M", "--rounds", "1", "--json"]
    done = run(*command, cwd=folder)
    return json.loads(done.stdout)["results"][0]["reducer"], done.stderr


def test_a_wheel_built_from_the_source_archive(repository, tmp_path):
    make_archive = "from setuptools import build_meta; build_meta.build_sdist('dist')"
    run(sys.executable, "-c", make_archive, cwd=repository)
    run(*PIP, "wheel", *OFFLINE, "-w", tmp_path, *repository.glob("dist/*.tar.gz"))
    (wheel,) = tmp_path.glob("accel_hal-*-cp310-abi3-*.whl")
    assert "accel/py.typed" in zipfile.ZipFile(wheel).namelist()
    assert install_and_bench(wheel, tmp_path)[0] == "shm"
    # Where the README leaves a user, beside a source folder that is also called accel.
    assert (
        "Self-test passed" in run(tmp_path / "venv/bin/accel", "doctor", "--check", cwd=ROOT).stdout
    )


def test_an_install_from_a_git_url(repository, tmp_path):
    assert install_and_bench(f"git+{repository.as_uri()}", tmp_path)[0] == "shm"


def test_an_install_without_a_compiler_says_so_once_and_uses_gloo(repository, tmp_path):
    no_compiler = {"CC": "no-such-compiler", "CXX": "no-such-compiler"}
    reducer, messages = install_and_bench(repository, tmp_path, no_compiler)
    assert reducer == "gloo"
    assert messages.count("C++ extension is not available") == 1
