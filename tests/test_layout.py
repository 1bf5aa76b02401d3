"""The rules of the code base that a linter cannot state."""

import ast
import graphlib
import re
import sys
from importlib.util import resolve_name

import accel
from support.commands import ROOT, run

ARCHITECTURE = ROOT / "docs/architecture.md"

#: Lowest first. A module may import from its own layer and from those before it.
#: The modules that are directly in accel/ are below all of these.
CORE = """base launcher tensors platforms comm diagnosis collectives runtime c10d attn parallel
fusion testing cli"""
#: Likewise within backends/, which may also import the core up to `comm`.
BACKENDS = """generic cpu.kernels cpu.gloo cpu.shm cpu.p2p cpu.net cpu
gpu.common gpu.ipc gpu.library gpu.sequence gpu.quick gpu.attention gpu.matmul gpu
cuda rocm npu xpu mps"""
LAYERS = [
    "accel",
    *(f"accel.{name}" for name in CORE.split()),
    "accel.backends",
    *(f"accel.backends.{name}" for name in BACKENDS.split()),
]


def sources(*folders):
    return [path for folder in folders for path in (ROOT / folder).rglob("*.py")]


def package_of(path):
    return re.sub(r"^backends", "accel.backends", ".".join(path.relative_to(ROOT).parts[:-1]))


def module_of(path):
    return f"{package_of(path)}.{path.stem}".removesuffix(".__init__")


MODULES = {module_of(path): path for path in sources("accel", "backends")}


def imports(path, with_annotations=True):
    """Yields the full name of everything that a file imports, within functions too."""
    pending = [ast.parse(path.read_text())]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package_of(path))
            yield from (f"{module}.{alias.name}" for alias in node.names)
        is_for_annotations = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        if with_annotations or not is_for_annotations:
            pending += ast.iter_child_nodes(node)


def dependencies(module):
    """The modules of accel that `module` imports when it runs."""
    names = imports(MODULES[module], with_annotations=False)
    # The C++ extension depends on nothing, whatever folder it is built into.
    names = [name for name in names if "_native" not in name.split(".")]
    return {name if name in MODULES else name.rpartition(".")[0] for name in names} & {*MODULES}


def layer(module):
    package = package_of(MODULES[module])
    package = re.sub(r"\.(conformance|startup)$", "", package)
    assert package in LAYERS, f"give {package} a place among the layers, and in architecture.md"
    return LAYERS.index(package)


def may_import(module, other):
    highest, lowest_backend = LAYERS.index("accel.comm"), LAYERS.index("accel.backends")
    if layer(module) >= lowest_backend and highest < layer(other) < lowest_backend:
        return False
    return layer(other) <= layer(module)


def test_imports_follow_the_layers():
    found = [(module, other) for module in MODULES for other in sorted(dependencies(module))]
    assert ("accel.collectives.api", "accel.comm.communicator") in found
    assert [pair for pair in found if not may_import(*pair)] == [("accel.__main__", "accel.cli")]


def test_no_imports_form_a_cycle():
    graph = {module: dependencies(module) - {module} for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_map_lists_the_layers_in_order():
    listed = re.findall(r"^\| `((?:accel|backends)/[\w/]+)/`", ARCHITECTURE.read_text(), re.M)
    folders = [package_of(ROOT / folder / "__init__.py") for folder in listed]
    assert folders == [name for name in LAYERS if name not in ("accel", "accel.backends")]


def test_the_map_names_only_files_that_exist():
    named = re.findall(r"`([\w/]+\.(?:py|cpp))`", ARCHITECTURE.read_text())
    tops = [ROOT, ROOT / "accel", ROOT / "backends"]
    assert named
    assert [name for name in named if not any((top / name).exists() for top in tops)] == []


def test_no_test_module_imports_another():
    for path in sources("tests"):
        assert not [name for name in imports(path) if re.search(r"(^|\.)test_", name)], path


def test_the_core_reaches_backends_only_by_import_string():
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


def test_private_torch_names_are_used_only_in_the_wrappers():
    private = re.compile(r"\b(torch|dist|group|backend)(\.\w+)*\._[a-zA-Z]|distributed_c10d")
    users = [path.name for path in sources("accel", "backends") if private.search(path.read_text())]
    assert sorted(users) == [
        "c10d_internals.py",
        "c10d_records.py",
        "c10d_symmetric.py",
        "sitecustomize.py",
        "torch_internals.py",
    ]


def test_settings_are_read_in_one_module_and_documented():
    read = re.compile(r'"(ACCEL_[A-Z_]+)"')
    found = {path.name: read.findall(path.read_text()) for path in sources("accel", "backends")}
    assert [name for name, variables in found.items() if variables] == ["settings.py"]
    manual = (ROOT / "docs/api.md").read_text()
    assert [variable for variable in found["settings.py"] if variable not in manual] == []


def test_every_public_name_loads_and_is_typed_and_documented():
    typed = {name.rpartition(".")[2] for name in imports(ROOT / "accel/__init__.py")}
    assert typed - {"importlib", "forks", "hooks"} == set(accel.__all__)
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
assert [n for n in sys.modules if n.startswith("accel")] == ["accel.forks", "accel.hooks", "accel"]
accel.current_platform().get_device_name(), accel.launch_info()
accel.is_torch_cuda_available(), accel.is_torch_npu_available(), accel.is_torch_equal_or_newer("2")
print("torch" in sys.modules)
"""
    assert run(sys.executable, "-c", program).stdout == "False\n"
