"""Runs programs as a user would."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import accel

ROOT = Path(__file__).parents[2]
ACCEL = [sys.executable, "-m", "accel"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]


def run(*command, code=0, env=None, cwd=None, seconds=400):
    """Runs a command, checks its exit code, and returns the completed process."""
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        timeout=seconds,
        env=os.environ | (env or {}),
        cwd=cwd,
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done


def torchrun(ranks, *arguments):
    port = str(accel.find_available_port())
    return run(*TORCHRUN, "--master-port", port, "--nproc-per-node", str(ranks), *arguments)


def missing(what):
    """Skips a test that lacks `what`. Under CI it fails, as `.ci/run` provides everything."""
    reason = f"needs {what}: see .ci/run"
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def require(what):
    """Returns the path of a program, or of a folder if `what` is a `Path`."""
    found = (what if what.exists() else None) if isinstance(what, Path) else shutil.which(what)
    return found or missing(what)


def require_module(name):
    """Imports and returns a package that accel does not depend on."""
    return importlib.import_module(name) if importlib.util.find_spec(name) else missing(name)
