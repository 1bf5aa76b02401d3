"""What a rank does for a distributed test, in the order in which pytest's process asks for it."""

import contextlib
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pytest
import torch
import torch.distributed as dist

from ..base import torch_internals
from ..collectives import api as collectives
from ..errors import AccelError
from ..launcher import launch_info
from ..platforms import registry
from ..platforms.platform import Platform
from ..runtime import job as runtime
from . import fixtures, isolation, modules, pickling, worker


class Body(NamedTuple):
    function: Callable[..., object]
    arguments: Mapping[str, object]
    #: All that run on the ranks, whether or not the test takes them.
    fixtures: Sequence[fixtures.OnRanks]
    warning_filters: Sequence[Any]
    log_level: int
    #: The value of PYTEST_CURRENT_TEST.
    name: str


class Remarks(NamedTuple):
    #: The arguments of `warnings.showwarning`.
    warnings: list[tuple[str, type[Warning], str, int]]
    properties: list[tuple[str, object]]


_world: object = None
_device_type = "cpu"
_groups_made = (0, 0)
_cleanup = contextlib.ExitStack()
_warned: list[warnings.WarningMessage] = []
_failure: pytest.ExceptionInfo[BaseException] | None = None


def enter(path: list[str], folder: str, sources: Sequence[modules.Source]) -> None:
    sys.path[:] = path
    os.chdir(folder)
    with warnings.catch_warnings(record=True):  # pytest has reported these, in collecting
        modules.load(sources, worker.item.config)


def choose_platform(registered: Mapping[str, str | type[Platform]]) -> None:
    """`registered` has those that pytest's process was told of by other means than an import."""
    for name, platform in registered.items():
        if name not in registry.names():
            registry.register_platform(name, platform)
    found, launch = registry.current_platform(), launch_info()
    if launch.world_size > found.device_count():
        os.environ.update(found.sharing_environment(launch.rank))


def join(timeout: float) -> None:
    global _world, _groups_made, _device_type
    _device_type = runtime.init(timeout).device.type
    _world, _groups_made = dist.group.WORLD, torch_internals.groups_made()


def try_the_device() -> None:
    device = registry.current_platform().set_device(0)
    if (torch.ones(2, device=device) + 1).cpu().tolist() != [2, 2]:
        raise AccelError("1 + 1 is not 2 on it")


def call(body: Body) -> None:
    __tracebackhide__ = True
    global _warned
    fixtures.properties.clear()
    _cleanup.enter_context(isolation.restoring(_device_module()))
    os.environ["PYTEST_CURRENT_TEST"] = body.name
    _warned = _cleanup.enter_context(warnings.catch_warnings(record=True))
    warnings.resetwarnings()
    warnings.filters.extend(body.warning_filters)  # type: ignore[attr-defined]
    warnings.simplefilter("ignore", pytest.PytestUnknownMarkWarning)  # unknown only here
    _cleanup.enter_context(isolation.warning_of_stray_exceptions())
    _cleanup.enter_context(isolation.logging_to_stderr(body.log_level))
    values = fixtures.Values(_cleanup)
    with _Noting():
        for fixture in body.fixtures:
            values.of(fixture)
        result = values.call(body.function, body.arguments)
        if inspect.isawaitable(result) or inspect.isgenerator(result):
            raise TypeError(f"the test returned a {type(result).__name__}, so it has not run")
        if result is not None:
            text = f"{body.name} returned {type(result)!r}. Did you mean `assert`, not `return`?"
            kind = getattr(pytest, "PytestReturnNotNoneWarning", UserWarning)
            warnings.warn(text, kind, stacklevel=1)
        _finish_device_work()


def describe_failure() -> tuple[str, str] | None:
    """pytest's one line and its whole report. This may hang: it prints tensors."""
    if _failure is None:
        return None
    return _failure.exconly(tryshort=True), str(worker.item.repr_failure(_failure))


def remarks() -> Remarks:
    return Remarks([_portable(warning) for warning in _warned], fixtures.properties)


def tear_down() -> Remarks:
    __tracebackhide__ = True
    global _failure
    _failure = None
    with _Noting():
        _cleanup.close()
    return remarks()


def check_group() -> None:
    """Raises, or hangs, unless the next test would find the group as good as new."""
    # Subgroups would pile up, and one that not all ranks have made shifts the names of later ones.
    if not _has_group() or torch_internals.groups_made() != _groups_made:
        raise AccelError("the test has made or ended groups")
    collectives.barrier()
    module = _device_module()
    if hasattr(module, "empty_cache"):
        module.empty_cache()  # other workers may need the memory


class _Noting(contextlib.AbstractContextManager[None]):
    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        global _failure
        if error is not None:
            _failure = pytest.ExceptionInfo.from_exception(error)


def _device_module() -> Any:
    """None until the device's runtime has started."""
    module = getattr(torch, _device_type, None) if _has_group() else None
    return module if getattr(module, "is_initialized", bool)() else None


def _has_group() -> bool:
    return _world is not None and dist.group.WORLD is _world


def _finish_device_work() -> None:
    """So that a kernel's fault or hang is this test's, and not the next one's."""
    if module := _device_module():
        module.synchronize()


def _portable(warning: warnings.WarningMessage) -> tuple[str, type[Warning], str, int]:
    category = UserWarning if pickling.obstacle(warning.category) else warning.category
    return str(warning.message), category, warning.filename, warning.lineno
