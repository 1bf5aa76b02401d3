"""Pickling between pytest and its own ranks, of what tests are given: lambdas and tensors too."""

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

# A copy of one of these would observe and control nothing.
_LIVE = (
    pytest.CaptureFixture,
    pytest.Config,
    pytest.FixtureRequest,
    pytest.Item,
    pytest.LogCaptureFixture,
    pytest.MonkeyPatch,
)

# pytest's exceptions claim to be built in, where pickle would not find them.
_OUTCOMES: Sequence[type] = (pytest.skip.Exception, pytest.xfail.Exception, pytest.fail.Exception)

_FUNCTION_ATTRIBUTES = ("__name__", "__qualname__", "__defaults__", "__kwdefaults__", "__dict__")

unpack = pickle.loads


def pack(value: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


def obstacle(value: object) -> str | None:
    """Why `value` would not arrive, or None if it would."""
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
            return _by_name(value) or _take_apart(value)
        elif isinstance(value, type) and value.__module__ == "conftest":
            return _by_name(value) or NotImplemented
        return NotImplemented


def _outcome_class(index: int) -> type:
    return _OUTCOMES[index]


def _by_name(value: FunctionType | type) -> Any:
    """Unlike pickle's, this allows for several modules `conftest`, and for decorators."""
    for module in modules.named(value.__module__):
        for path in (value.__qualname__, value.__name__):
            with contextlib.suppress(AttributeError):
                if _attribute(module, path) is value:
                    is_plain = path == value.__qualname__ and module.__name__ != "conftest"
                    return path if is_plain else (_attribute, (module, path))
    return None


def _attribute(module: object, path: str) -> object:
    return functools.reduce(getattr, path.split("."), module)


def _take_apart(function: FunctionType) -> Any:
    """Both sides run one interpreter, so code can travel. Its globals are the other side's."""
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    module = function.__globals__["__name__"], function.__globals__.get("__file__")
    # Filled in afterwards, because these may refer to the function itself.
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
