"""Imports a test's modules on a rank, under the names that they have in pytest's process.

Modules are identified by file as well as by name. Several folders may each have a `conftest`, and
`--import-mode=importlib` invents names that an import statement cannot find.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib import util
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import pytest

_by_file: dict[str | None, ModuleType] = {}


class Source(NamedTuple):
    """Where a module comes from, in enough detail for a rank to import it."""

    name: str
    #: None for a namespace package, which has no `__init__.py`.
    file: str | None
    #: The package's `__path__`. None if the module is not a package.
    folders: list[str] | None


def sources_for(
    config: pytest.Config, path: Path | None = None, test_module: ModuleType | None = None
) -> list[Source]:
    """Lists the modules that a rank must import for a test, in import order.

    These are the conftest files in the folders above `path`, outermost first, and then
    `test_module`. Each is preceded by its parent packages. Without `path`, every conftest that
    pytest has loaded is listed.
    """
    conftests = {
        Path(plugin.__file__ or "").parent: plugin
        for plugin in config.pluginmanager.get_plugins()
        if isinstance(plugin, ModuleType) and plugin.__name__.rpartition(".")[2] == "conftest"
    }
    above = sorted(conftests if path is None else conftests.keys() & path.parents)
    found = []
    for module in filter(None, [*map(conftests.get, above), test_module]):
        _by_file[module.__file__ or ""] = module
        parts = module.__name__.split(".")
        packages = [sys.modules.get(".".join(parts[:end])) for end in range(1, len(parts))]
        for each in filter(None, [*packages, module]):
            folders = list(each.__path__) if hasattr(each, "__path__") else None
            found.append(Source(each.__name__, getattr(each, "__file__", None), folders))
    return found


def load(sources: Sequence[Source], config: pytest.Config) -> None:
    """Imports `sources` on a rank, and registers their `pytest_assertrepr_compare` hooks."""
    for source in sources:
        module = sys.modules.get(source.name)
        if module is None or getattr(module, "__file__", None) != source.file:
            module = sys.modules[source.name] = _by_file.get(source.file) or _execute(source)
        if source.file and source.file not in _by_file:
            _by_file[source.file] = module
            if explain := getattr(module, "pytest_assertrepr_compare", None):
                hooks = type("Hooks", (), {"pytest_assertrepr_compare": explain})
                config.pluginmanager.register(hooks, source.file)


def named(name: str) -> list[ModuleType]:
    """Returns the loaded modules that `name` may refer to. "conftest" can refer to several."""
    shadowed = _by_file.values() if name == "conftest" else ()
    return [module for module in (sys.modules.get(name), *shadowed) if module is not None]


def find(name: str, file: str | None) -> ModuleType:
    """Returns the module loaded from `file`, or else imports `name`. Called when unpickling."""
    return _by_file.get(file) or sys.modules.get(name) or importlib.import_module(name)


def _execute(source: Source) -> ModuleType:
    """Creates and runs a module. Unless it is a package, pytest rewrites its assertions."""
    __tracebackhide__ = True
    if source.file is None:
        module = sys.modules[source.name] = ModuleType(source.name)
        module.__path__ = source.folders or []
        return module
    # pytest installs no assertion rewriter under --assert=plain.
    rewriter = next((hook for hook in sys.meta_path if hasattr(hook, "mark_rewrite")), None)
    spec = util.spec_from_file_location(
        source.name,
        source.file,
        loader=rewriter if source.folders is None else None,  # type: ignore[arg-type]
        submodule_search_locations=source.folders,
    )
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[source.name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    package, _, last = source.name.rpartition(".")
    if package in sys.modules:
        setattr(sys.modules[package], last, module)
    return module
