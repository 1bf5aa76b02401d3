"""The pytest plugin's hooks. Turn it on with `-p accel.testing.plugin`, or in `pytest_plugins`.

Modules that import torch are imported lazily, so that loading the plugin is fast.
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
    """Parametrizes a distributed test over the world sizes in its mark."""
    is_asked_for = "world_size" in metafunc.fixturenames
    sizes = marks.listed_sizes(metafunc.definition, is_asked_for)
    # pytest rejects a parameter that nothing requests, so request it on the test's behalf.
    if not is_asked_for and (sizes or marks.parametrizes_size(metafunc.definition)):
        metafunc.fixturenames.append("world_size")
    if sizes:
        metafunc.parametrize("world_size", sizes, ids="{}ranks".format)


def pytest_collection_finish(session: pytest.Session) -> None:
    """Saves the environment for the fork server, before any fixture can change it."""
    session.config.stash[_ENVIRONMENT] = dict(os.environ)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtestloop(session: pytest.Session) -> Any:
    try:
        return (yield)
    finally:
        if _POOL in session.config.stash:
            # Workers write coverage data on exit, so stop them before pytest-cov reads it.
            session.config.stash[_POOL].close()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item) -> Any:
    """Starts the fork server early, so that pytest-timeout does not count that against the test.

    Errors are ignored here, because setting up or running the test raises them again.
    """
    with contextlib.suppress(Exception, marks.Misuse):
        if item.get_closest_marker("distributed") and not marks.skip_reason(item):
            pool_of(item.config).fork_server()
    return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> Any:
    """Reports `Misuse` as a failure even if the test is marked `xfail`."""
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
    # Drop the placeholders, which keep other fixtures' values alive.
    item.stash[fixtures.DEFERRED] = []


@pytest.fixture
def accel_ctx(request: pytest.FixtureRequest) -> object:
    """Returns this rank's `accel.init()` context, in a test marked `distributed`.

    With `distributed(init=False)`, returns `accel.launch_info()` instead. A function-scoped fixture
    that requests `accel_ctx` also runs on each rank.
    """
    plan = marks.plan_for(request.node)
    if plan is None:
        raise marks.Misuse("accel_ctx needs pytest.mark.distributed on the test")
    from ..runtime.job import init

    return fixtures.OnRanks("accel_ctx", init if plan.init else launch_info)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(
    fixturedef: pytest.FixtureDef[Any], request: Any
) -> fixtures.OnRanks | None:
    """Gives pytest a placeholder instead of running a fixture that must run on the ranks."""
    if fixturedef.scope != "function" or not request.node.get_closest_marker("distributed"):
        return None
    stand_in = fixtures.defer(fixturedef, request)
    if stand_in is not None:
        fixturedef.cached_result = stand_in, fixturedef.cache_key(request), None
        request.node.stash[fixtures.DEFERRED].append(stand_in)
    return stand_in


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    """Runs a distributed test on its ranks, instead of in pytest's process."""
    plan = marks.plan_for(pyfuncitem)
    if plan is None:
        return None
    from . import distributed

    config = pyfuncitem.config
    distributed.run(pyfuncitem, plan, pool_of(config), _forced(config))
    return True


def pool_of(config: pytest.Config) -> Pool:
    """Returns the session's pool of workers, creating it on first use."""
    from .pool import Pool

    if _POOL not in config.stash:
        config.stash[_POOL] = Pool(config, config.stash.get(_ENVIRONMENT, dict(os.environ)))
        config.add_cleanup(config.stash[_POOL].close)
    return config.stash[_POOL]


def _forced(config: pytest.Config) -> dict[str, str]:
    """Returns the environment variables that `--accel-platform` sets in every process."""
    name = config.getoption("accel_platform")
    return {settings.PLATFORM: name} if name else {}


def _unsupported_kind(item: pytest.Item) -> str | None:
    """Returns a description of `item` if it is a kind of test that cannot run on the ranks.

    Without this check, pytest would run such a test once in its own process, and it could pass.
    """
    if not isinstance(item, pytest.Function):
        return f"a {type(item).__name__}"
    if item.cls is not None and issubclass(item.cls, unittest.TestCase):
        return "a method of a unittest.TestCase: use a plain class"
    if marks.is_async(item.obj):
        return "an async function: call asyncio.run in a plain one"
    return None


def _probe(config: pytest.Config, name: str) -> None:
    """Raises `pytest.UsageError` unless a worker can compute on device 0 of the platform `name`.

    Platform detection does not initialise the driver, so it cannot notice a broken one.
    """
    from . import distributed

    try:
        problem = distributed.try_the_device(config)
    except AccelError as error:
        problem = f"could not start: {error}"
    if problem:
        raise pytest.UsageError(f"--accel-platform={name}: a self-test on device 0 {problem}")
