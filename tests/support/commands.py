"""Runs programs as a user would."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import accel

ROOT = Path(__file__).parents[2]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]


def run(*command, code=0, env=None, cwd=None):
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=400, env=os.environ | (env or {}), cwd=cwd
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done


def torchrun(ranks, *arguments):
    port = str(accel.find_available_port())
    return run(*TORCHRUN, "--master-port", port, "--nproc-per-node", str(ranks), *arguments)


def require(what):
    """A program's or a folder's path. `.ci/run` installs them all, so there none may be missing."""
    found = (what if what.exists() else None) if isinstance(what, Path) else shutil.which(what)
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}: see .ci/run")
    return found
