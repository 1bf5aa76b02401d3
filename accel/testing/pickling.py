"""Pickles the values that pass between pytest's process and the ranks.

Besides what `pickle` supports, this handles lambdas, closures, modules, objects defined in conftest
files and pytest's skip and fail exceptions. Tensors are copied by value.
"""

import contextlib
import functools
import io
import marshal
import pickle
from collections.abc import Callable, Sequence
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import pytest
import torch

from ..runtime.processes import dump_tensors, load_tensors
from . import modules

# These objects act on pytest's own process. A copy on a rank would silently do nothing, so pickling
# one is an error.
_LIVE = (
    pytest.CaptureFixture,
    pytest.Config,
    pytest.FixtureRequest,
    pytest.Item,
    pytest.LogCaptureFixture,
    pytest.MonkeyPatch,
)

# pytest's exceptions give `builtins` as their module, so pickle cannot look them up by name.
_OUTCOMES: Sequence[type] = (pytest.skip.Exception, pytest.xfail.Exception, pytest.fail.Exception)

_FUNCTION_ATTRIBUTES = ("__name__", "__qualname__", "__defaults__", "__kwdefaults__", "__dict__")

unpack = pickle.loads


def pack(value: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


def pickle_error(value: object) -> str | None:
    """Returns the error from pickling and unpickling `value`, or None if both succeed."""
    try:
        unpack(pack(value))
    except Exception as error:
        return str(error) or repr(error)
    return None


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _LIVE) or type(value) is pytest.WarningsRecorder:
            raise TypeError(f"a {type(value).__name__} works only in pytest's own process")
        if isinstance(value, torch.Tensor):
            return load_tensors, (dump_tensors(value),)
        if isinstance(value, type) and value in _OUTCOMES:
            return _outcome_class, (_OUTCOMES.index(value),)
        if isinstance(value, ModuleType):
            return modules.find, (value.__name__, vars(value).get("__file__"))
        if isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
            if getattr(type(value.__self__), value.__name__, None) is not value.__func__:
                return _bind, (value.__func__, value.__self__)
        elif isinstance(value, FunctionType):
            return _by_name(value) or _by_value(value)
        elif isinstance(value, type) and value.__module__ == "conftest":
            return _by_name(value) or NotImplemented
        return NotImplemented


def _outcome_class(index: int) -> type:
    return _OUTCOMES[index]


def _by_name(value: FunctionType | type) -> Any:
    """Returns a `__reduce__` value that refers to `value` by name, or None if no name finds it.

    Unlike pickle's own lookup, this handles several modules called `conftest`, and decorated
    functions that are reachable by `__name__` but not by `__qualname__`.
    """
    for module in modules.named(value.__module__):
        for path in (value.__qualname__, value.__name__):
            with contextlib.suppress(AttributeError):
                if _attribute(module, path) is value:
                    is_plain = path == value.__qualname__ and module.__name__ != "conftest"
                    return path if is_plain else (_attribute, (module, path))
    return None


def _attribute(module: object, path: str) -> object:
    return functools.reduce(getattr, path.split("."), module)


def _by_value(function: FunctionType) -> Any:
    """Returns a `__reduce__` value that rebuilds a lambda or closure from its code and cells.

    Marshalling the code is safe because both processes run the same Python. Globals are not copied:
    the new function uses those of the same module in the receiving process.
    """
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    module = function.__globals__["__name__"], function.__globals__.get("__file__")
    # `_fill` sets these after the function is created, because they may refer to the function.
    state = cells, {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
    return _new_function, (marshal.dumps(function.__code__), *module), state, None, None, _fill


def _new_function(marshalled: bytes, module: str, file: str | None) -> FunctionType:
    code = marshal.loads(marshalled)
    closure = tuple(CellType() for _ in code.co_freevars)
    return FunctionType(code, vars(modules.find(module, file)), closure=closure)


def _fill(function: FunctionType, state: tuple[Sequence[object], dict[str, object]]) -> None:
    cells, attributes = state
    for cell, value in zip(function.__closure__ or (), cells, strict=True):
        cell.cell_contents = value
    for name, value in attributes.items():
        setattr(function, name, value)


def _bind(function: Callable[..., object], instance: object) -> MethodType:
    return MethodType(function, instance)
