"""Imports torch_npu, which often fails, and says why."""

import functools
import importlib
import importlib.util
import os
import sys
from importlib import metadata

from accel.base import torch_build
from accel.problem import Problem

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"


def is_installed() -> bool:
    return sys.modules.get("torch_npu") is not None or bool(importlib.util.find_spec("torch_npu"))


def version() -> str | None:
    try:
        return metadata.version("torch_npu")
    except metadata.PackageNotFoundError:
        return None


@functools.cache
def import_problem() -> Problem | None:
    """Tried once only: a second import would trip over what the first had registered."""
    # torch would load torch_npu itself, and fail with it. torch_npu switches that off in the same
    # way, but does not switch it back after an error.
    before = os.environ.get(_AUTOLOAD)
    os.environ[_AUTOLOAD] = "0"
    try:
        importlib.import_module("torch_npu")
    except (Exception, SystemExit) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(". ")
        return Problem(f"torch_npu cannot be imported: {type(error).__name__}: {cause}", _cure())
    finally:
        del os.environ[_AUTOLOAD]
        if before is not None:
            os.environ[_AUTOLOAD] = before
    return None


def _cure() -> str:
    theirs, ours = _series(version()), _series(torch_build.version())
    if torch_build.field("cuda") or torch_build.field("hip"):
        cure = "Install the CPU build of torch: torch_npu works with no other."
    elif theirs and theirs != ours:
        cure = f"Install torch-npu {ours} or torch {theirs}: their versions must match."
    else:
        cure = "Install CANN, and source its set_env.sh."
    return f"{cure} To do without the NPU, uninstall torch-npu."


def _series(version: str | None) -> str:
    return ".".join((version or "").split(".")[:2])
