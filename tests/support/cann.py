"""Loads the real torch-npu wheel, which `scripts/setup-npu` installs in .venv-npu.

Huawei's CANN libraries are replaced by stubs. So the names, the signatures and torch_npu's own
Python and C++ are real, but nothing is computed.
"""

import re

import torch

from .accelerators import DOUBLES
from .commands import ROOT, require, run

_WHEEL = ROOT / ".venv-npu"
_LIBRARIES = "ascendcl hccl acl_op_compiler ge_runner graph acl_tdt_channel ascend_hal"


def without_stubs():
    """Returns environment variables with which Python finds torch_npu, but not CANN's libraries."""
    # The wheel loads only with the version of torch that it was built for.
    require(_WHEEL / f"torch_npu-{torch.__version__.partition('+')[0]}.dist-info")
    return {"PYTHONPATH": str(_WHEEL)}


def with_stubs(folder):
    """Builds the stubs in `folder`, and returns environment variables that load torch_npu."""
    variables, written = without_stubs(), (DOUBLES / "cann.c").read_text()
    undefined = run("nm", "-D", "--undefined-only", *_WHEEL.glob("torch_npu/**/*.so")).stdout
    names = set(re.findall(r" U ((?:acl|rt|Hccl|Msprof|_ZNK?2ge)\w+)", undefined))
    # torch_npu looks up more functions at run time, by name.
    texts = run("strings", _WHEEL / "torch_npu/lib/libtorch_npu.so").stdout
    names |= set(re.findall(r"^(?:acl(?:rt|mdl|Get|Set)|Hccl)\w+$", texts, re.MULTILINE))
    empty = (f"int {name}() {{ return 0; }}\n" for name in names if f" {name}(" not in written)
    (folder / "stubs.c").write_text(written + "".join(empty))
    run("cc", "-shared", "-fPIC", "-o", folder / "stubs.so", folder / "stubs.c")
    for name in _LIBRARIES.split():
        (folder / f"lib{name}.so").symlink_to("stubs.so")
    for name in ("opp", "runtime", "compiler"):
        (folder / name).mkdir()
    paths = dict.fromkeys(["LD_LIBRARY_PATH", "ASCEND_HOME_PATH"], str(folder))
    return variables | paths | {"ASCEND_OPP_PATH": str(folder / "opp")}
