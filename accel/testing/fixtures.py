"""Support for fixtures that run on each rank: `accel_ctx`, and the fixtures that depend on it.

pytest's process does not call such a fixture. It stores an `OnRanks` placeholder as the fixture's
value, and each rank later makes the call. All other fixtures run once, in pytest's process, and the
ranks get pickled copies of their values.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import MethodType, SimpleNamespace
from typing import Any

import pytest

from .marks import Misuse, is_async


@dataclass(eq=False, repr=False)
class OnRanks:
    """A placeholder for a fixture's value, which each rank computes as `function(**arguments)`.

    `fixture` is the fixture's name. The arguments may be placeholders themselves.
    """

    fixture: str
    function: Callable[..., object]
    arguments: Mapping[str, object] = field(default_factory=dict)

    def __getattr__(self, name: str) -> Any:
        # pickle and pytest probe for optional private attributes, and need no explanation.
        if name.startswith("_"):
            raise AttributeError(name)
        raise AttributeError(
            f"{self.fixture} exists only on the ranks. A fixture that reads its {name!r} must"
            f" have {self.fixture} among its parameters"
        )

    def __repr__(self) -> str:
        return f"<{self.fixture}, on each rank>"


#: The stash key for a test's `OnRanks` placeholders, in the order in which pytest set them up.
DEFERRED = pytest.StashKey[list[OnRanks]]()
#: The (name, value) pairs that the current test has passed to `record_property` on this rank.
properties: list[tuple[str, object]] = []


def _monkeypatch() -> Iterator[pytest.MonkeyPatch]:
    with pytest.MonkeyPatch.context() as patch:
        yield patch


def _record_property() -> Callable[[str, object], None]:
    return lambda name, value: properties.append((name, value))


_OWN_TO_EACH_RANK = {
    "monkeypatch": OnRanks("monkeypatch", _monkeypatch),
    "record_property": OnRanks("record_property", _record_property),
}


def for_ranks(arguments: Mapping[str, object]) -> dict[str, object]:
    """Replaces `monkeypatch` and `record_property` with placeholders, so each rank gets its own."""
    return {name: _OWN_TO_EACH_RANK.get(name, value) for name, value in arguments.items()}


def defer(definition: "pytest.FixtureDef[Any]", request: pytest.FixtureRequest) -> OnRanks | None:
    """Returns a placeholder for a fixture that must run on the ranks, or None for any other.

    A fixture must run on the ranks if one of its arguments is a placeholder. Its `request` argument
    cannot be pickled, and is replaced by an object that has only `param`.
    """
    arguments = {name: request.getfixturevalue(name) for name in definition.argnames}
    if not any(isinstance(value, OnRanks) for value in arguments.values()):
        return None
    if is_async(definition.func):
        raise Misuse(f"the fixture {definition.argname} runs on the ranks, so it cannot be async")
    if "request" in arguments:
        has_param = hasattr(request, "param")
        arguments["request"] = SimpleNamespace(**({"param": request.param} if has_param else {}))
    function = definition.func
    if inspect.ismethod(function) and isinstance(request.instance, type(function.__self__)):
        function = MethodType(function.__func__, request.instance)
    return OnRanks(definition.argname, function, for_ranks(arguments))


class Values:
    """Evaluates one test's `OnRanks` placeholders on a rank. Teardowns are pushed onto `stack`."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._made: dict[OnRanks, object] = {}

    def of(self, value: object) -> object:
        """Returns a placeholder's value, running its fixture once. Returns other values as is."""
        __tracebackhide__ = True
        if not isinstance(value, OnRanks):
            return value
        if value not in self._made:
            self._made[value] = self.call(value.function, value.arguments)
            if inspect.isgeneratorfunction(value.function):
                made: Any = self._made[value]
                self._made[value] = next(made)
                self._stack.callback(_finish, value.fixture, made)
        return self._made[value]

    def call(self, function: Callable[..., object], arguments: Mapping[str, object]) -> object:
        """Calls `function`, after evaluating any placeholders among `arguments`."""
        __tracebackhide__ = True
        values = {}
        for name, value in arguments.items():
            values[name] = self.of(value)
        return function(**values)


def _finish(fixture: str, generator: Iterator[object]) -> None:
    """Runs a fixture's teardown: the code after its `yield`."""
    __tracebackhide__ = True
    for _ in generator:
        raise RuntimeError(f"the fixture {fixture} has more than one `yield`")
