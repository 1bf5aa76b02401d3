"""Fixtures for the conformance checks."""

from collections.abc import Callable

import pytest

from accel.runtime.job import Context

from . import machine
from .helpers import Check


@pytest.fixture(scope="session", autouse=True)
def _machine_in_junit(record_testsuite_property: Callable[[str, object], None]) -> None:
    for name, value in machine.describe().items():
        record_testsuite_property(name, str(value))


@pytest.fixture
def check(accel_ctx: Context, record_property: Callable[[str, object], None]) -> Check:
    return Check(accel_ctx, record_property)
