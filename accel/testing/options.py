"""The plugin's command-line options and settings."""

import math
import os
from typing import Any, NamedTuple

import pytest


class _Number(NamedTuple):
    kind: type[int] | type[float]
    default: int
    least: float
    meaning: str


_NUMBERS = {
    "accel_timeout": _Number(float, 300, 0.001, "seconds that a distributed test may take"),
    "accel_max_ranks": _Number(int, 8, 1, "most ranks in a test that shares the CPU or devices"),
    "accel_max_groups": _Number(int, 0, 0, "most worker groups alive at once; 0 picks by platform"),
}


def declare(parser: pytest.Parser) -> None:
    group = parser.getgroup("accel")
    group.addoption(
        "--accel-platform",
        metavar="NAME",
        help="use this platform, and fail the run if it is unusable",
    )
    for name, setting in _NUMBERS.items():
        meaning = f"{setting.meaning} (default: {setting.default})"
        group.addoption(f"--{name.replace('_', '-')}", metavar="N", help=meaning)
        typed: Any = setting.kind.__name__ if pytest.version_tuple >= (8, 4) else None
        parser.addini(name, meaning, type=typed, default=str(setting.default))
    parser.addini("accel_preload", "modules to import once, before ranks are forked", type="args")


def ignore_the_users_pytest() -> None:
    """Keeps the user's pytest options and plugins out of a pytest session that accel starts."""
    for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(name, None)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"


def check(config: pytest.Config) -> None:
    """Raises `pytest.UsageError` if any of the plugin's options is invalid."""
    # An unset CI variable expands to an empty string.
    if config.getoption("accel_platform") == "":
        raise pytest.UsageError("--accel-platform names no platform")
    for name in _NUMBERS:
        number(config, name)


def number(config: pytest.Config, name: str) -> Any:
    """Returns a validated numeric setting, from the command line or else the configuration file."""
    setting, text = _NUMBERS[name], config.getoption(name)
    try:
        text = config.getini(name) if text is None else text
        value = setting.kind(text)
    except (TypeError, ValueError):
        value = math.nan
    if not setting.least <= value < math.inf:
        kind = "whole number" if setting.kind is int else "number"
        raise pytest.UsageError(f"{name} must be a {kind}, at least {setting.least}, not {text!r}")
    return value
