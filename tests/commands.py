"""Runs programs as a user would."""

import os
import subprocess
import sys
from pathlib import Path

import accel

ROOT = Path(__file__).parent.parent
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
