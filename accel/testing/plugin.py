"""The pytest plugin. Turn it on with `-p accel.testing.plugin`, or in `pytest_plugins`.

What needs torch is imported only once a test needs it.
"""

from __future__ import annotations

import contextlib
import os
import unittest
from typing import TYPE_CHECKING, Any

import pytest

from .. import __version__
from ..base import settings, torch_build
from ..errors import AccelError
from ..launcher import launch_info
from ..platforms import registry
from . import fixtures, hardware, marks, options

if TYPE_CHECKING:
    from .pool import Pool

_POOL: pytest.StashKey[Pool] = pytest.StashKey()
_ENVIRONMENT = pytest.StashKey[dict[str, str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    options.declare(parser)


def pytest_configure(config: pytest.Config) -> None:
    for name, description in marks.DESCRIPTIONS.items():
        config.addinivalue_line("markers", name + description)
    options.check(config)
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    for name, value in _forced(config).items():
        patch.setenv(name, value)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    name = config.getoption("accel_platform")
    try:
        if name and (reason := registry.why_not(name)):
            raise pytest.UsageError(f"--accel-platform={name}: {reason}")
        found = hardware.detect()
    except AccelError as error:
        raise pytest.UsageError(str(error)) from None
    if name and found.device_count is not None and not hasattr(config, "workerinput"):
        _probe(config, name)


def pytest_report_header(config: pytest.Config) -> str:
    return f"accel {__version__}: {hardware.detect()}, torch {torch_build.version()}"


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    is_asked_for = "world_size" in metafunc.fixturenames
    sizes = marks.listed_sizes(metafunc.definition, is_asked_for)
    # The test need not take it, though pytest insists that something does.
    if not is_asked_for and (sizes or marks.parametrizes_size(metafunc.definition)):
        metafunc.fixturenames.append("world_size")
    if sizes:
        metafunc.parametrize("world_size", sizes, ids="{}ranks".format)


def pytest_collection_finish(session: pytest.Session) -> None:
    session.config.stash[_ENVIRONMENT] = dict(os.environ)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtestloop(session: pytest.Session) -> Any:
    try:
        return (yield)
    finally:
        if _POOL in session.config.stash:
            session.config.stash[_POOL].close()  # before pytest-cov looks for the ranks' data


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item) -> Any:
    """Starts the nursery before pytest-timeout starts its clock. An error comes again later."""
    with contextlib.suppress(Exception, marks.Misuse):
        if item.get_closest_marker("distributed") and not marks.skip_reason(item):
            pool_of(item.config).fork_server()
    return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> Any:
    report = yield
    if call.excinfo and call.excinfo.errisinstance(marks.Misuse) and hasattr(report, "wasxfail"):
        del report.wasxfail
        report.outcome = "failed"
    return report


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> Any:
    if reason := marks.skip_reason(item):
        item.add_marker(pytest.mark.skip(reason=reason))
    if item.get_closest_marker("distributed") and (kind := _unsupported_kind(item)):
        raise marks.Misuse(f"pytest.mark.distributed cannot run {kind}")
    item.stash[fixtures.DEFERRED] = []
    return (yield)


def pytest_runtest_teardown(item: pytest.Item) -> None:
    item.stash[fixtures.DEFERRED] = []  # they hold other fixtures' values


@pytest.fixture
def accel_ctx(request: pytest.FixtureRequest) -> object:
    """On each rank of a `distributed` test: `accel.init()`, or with init=False `launch_info()`."""
    plan = marks.plan_for(request.node)
    if plan is None:
        raise marks.Misuse("accel_ctx needs pytest.mark.distributed on the test")
    from ..runtime.job import init

    return fixtures.OnRanks("accel_ctx", init if plan.init else launch_info)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(
    fixturedef: pytest.FixtureDef[Any], request: Any
) -> fixtures.OnRanks | None:
    if fixturedef.scope != "function" or not request.node.get_closest_marker("distributed"):
        return None
    stand_in = fixtures.defer(fixturedef, request)
    if stand_in is not None:
        fixturedef.cached_result = stand_in, fixturedef.cache_key(request), None
        request.node.stash[fixtures.DEFERRED].append(stand_in)
    return stand_in


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    plan = marks.plan_for(pyfuncitem)
    if plan is None:
        return None
    from . import distributed

    config = pyfuncitem.config
    distributed.run(pyfuncitem, plan, pool_of(config), _forced(config))
    return True


def pool_of(config: pytest.Config) -> Pool:
    from .pool import Pool

    if _POOL not in config.stash:
        config.stash[_POOL] = Pool(config, config.stash.get(_ENVIRONMENT, dict(os.environ)))
        config.add_cleanup(config.stash[_POOL].close)
    return config.stash[_POOL]


def _forced(config: pytest.Config) -> dict[str, str]:
    name = config.getoption("accel_platform")
    return {settings.PLATFORM: name} if name else {}


def _unsupported_kind(item: pytest.Item) -> str | None:
    """pytest would run these once, in its own process, and they would pass."""
    if not isinstance(item, pytest.Function):
        return f"a {type(item).__name__}"
    if item.cls is not None and issubclass(item.cls, unittest.TestCase):
        return "a method of a unittest.TestCase: use a plain class"
    if marks.is_async(item.obj):
        return "an async function: call asyncio.run in a plain one"
    return None


def _probe(config: pytest.Config, name: str) -> None:
    """Detection starts no driver, so it cannot tell whether one would start."""
    from . import distributed
    from .pool import Pool

    pool = Pool(config, dict(os.environ))
    try:
        problem = distributed.try_the_device(config, pool)
    except AccelError as error:
        problem = f"could not start: {error}"
    finally:
        pool.close()
    if problem:
        raise pytest.UsageError(f"--accel-platform={name}: a trial of device 0 {problem}")
