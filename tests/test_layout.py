"""The rules of the code base that a linter cannot state."""

import ast
import re
import sys

import accel
from support.commands import ROOT, run


def sources(*folders):
    return [path for folder in folders for path in (ROOT / folder).rglob("*.py")]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_the_core_reaches_backends_only_through_the_registry():
    for path in sources("accel"):
        assert not [name for name in imports(path) if "backends" in name.split(".")], path


def test_the_core_tests_no_vendors_name():
    for path in sources("accel"):
        assert not re.search(
            r"""(==|!=| in) \(?["'](cuda|rocm|npu|gloo|nccl|hccl)""", path.read_text()
        ), path


def test_nothing_imports_a_top_level_backends():
    for path in sources("accel", "backends", "tests", "benchmarks", "examples"):
        assert not [name for name in imports(path) if name.startswith("backends")], path


def test_private_torch_names_are_used_in_one_module():
    private = re.compile(r"\b(torch|dist|group|backend)(\.\w+)*\._[a-zA-Z]|distributed_c10d")
    users = [path.name for path in sources("accel", "backends") if private.search(path.read_text())]
    assert users == ["torch_internals.py"]


def test_settings_are_read_in_one_module_and_documented():
    read = re.compile(r'"(ACCEL_[A-Z_]+)"')
    found = {path.name: read.findall(path.read_text()) for path in sources("accel", "backends")}
    assert [name for name, variables in found.items() if variables] == ["settings.py"]
    manual = (ROOT / "docs/api.md").read_text()
    assert [variable for variable in found["settings.py"] if variable not in manual] == []


def test_every_public_name_loads_and_is_typed_and_documented():
    typed = {name.rpartition(".")[2] for name in imports(ROOT / "accel/__init__.py")}
    assert typed - {"importlib", "forks"} == set(accel.__all__)
    manual = (ROOT / "docs/api.md").read_text()
    for name in accel.__all__:
        assert getattr(accel, name).__name__ == name
        assert name in manual


def test_the_subpackages_need_no_import_of_their_own():
    program = "import accel; print(accel.parallel.__name__, accel.fusion.__name__)"
    assert run(sys.executable, "-c", program).stdout == "accel.parallel accel.fusion\n"


def test_importing_accel_and_detecting_the_platform_do_not_import_torch():
    program = """
import sys, accel
assert [name for name in sys.modules if name.startswith("accel")] == ["accel.forks", "accel"]
accel.current_platform().get_device_name(), accel.launch_info()
accel.is_torch_cuda_available(), accel.is_torch_npu_available(), accel.is_torch_equal_or_newer("2")
print("torch" in sys.modules)
"""
    assert run(sys.executable, "-c", program).stdout == "False\n"
