"""Which build of torch is installed. Finding out does not import it."""

import functools
import importlib.util
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path


def field(name: str) -> str | None:
    """An attribute of `torch.version`. None if it is unset, or if torch is not installed."""
    loaded = sys.modules.get("torch.version")
    value = _read_version_file().get(name) if loaded is None else getattr(loaded, name, None)
    return str(value) if value else None


def version() -> str | None:
    return field("__version__")


def describe() -> str:
    """For the start of a sentence about the build."""
    return f"torch {version()}" if version() else "torch, which is not installed,"


@functools.cache
def _read_version_file() -> Mapping[str, object]:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return {}
    path = Path(spec.origin).with_name("version.py")
    return runpy.run_path(str(path)) if path.is_file() else {}
