"""Keeps worker processes alive between tests, so that later tests can reuse them.

A team is the set of workers of one job, one for each rank.
"""

import os
from collections.abc import Hashable, Mapping

import pytest

from ..platforms import registry
from . import options
from .fork_server import ForkServer
from .team import Team

# pytest settings that affect how a failure is formatted, and so must also apply on the ranks.
_FORWARDED_SETTINGS = ("truncation_limit_lines", "truncation_limit_chars")
# The default limit on live teams. It is enough for tests that alternate between a few world sizes.
_TEAMS = 4


class Pool:
    """Owns the fork server and the idle teams of workers."""

    def __init__(self, config: pytest.Config, environment: Mapping[str, str]) -> None:
        """Saves `environment` for the fork server, which imports torch under those variables.

        Using `os.environ` instead would let the first test's fixtures affect every later test.
        """
        self._config, self._environment = config, environment
        self._fork_server: ForkServer | None = None
        #: Teams that are waiting for a test, least recently used first.
        self._idle: dict[Hashable, Team] = {}
        self._pid, self._platform = os.getpid(), registry.current_platform()

    def fork_server(self) -> ForkServer:
        """Returns the fork server, starting a new one if none is running."""
        if self._fork_server is None or not self._fork_server.is_open:
            self.close()
            preload, started = self._config.getini("accel_preload"), self._config.invocation_params
            self._fork_server = ForkServer(
                self._arguments(), preload, self._environment, started.dir
            )
        return self._fork_server

    def new_team(self, size: int, environment: Mapping[str, str]) -> Team:
        """Starts `size` workers. If too many teams are idle, closes the oldest ones first."""
        while len(self._idle) >= self._most_teams():
            self._idle.pop(next(iter(self._idle))).close(gently=True)
        return Team(self.fork_server(), size, environment)

    def take(self, key: Hashable) -> Team | None:
        """Removes and returns the idle team kept under `key`, if all its workers are alive."""
        team = self._idle.pop(key, None)
        if team is not None and not all(map(team.is_alive, range(team.size))):
            team.close()
            return None
        return team

    def keep(self, key: Hashable, team: Team) -> None:
        self._idle[key] = team

    def close(self) -> None:
        """Stops the idle teams and the fork server. Does nothing in a fork of pytest's process."""
        if os.getpid() != self._pid:
            return
        try:
            while self._idle:
                self._idle.popitem()[1].close(gently=True)
        finally:
            if self._fork_server is not None:
                self._fork_server.close()

    def _most_teams(self) -> int:
        if chosen := options.number(self._config, "accel_max_groups"):
            return int(chosen)
        # Other libraries may allow only one job at a time. HCCL listens on a fixed port per device.
        return _TEAMS if self._platform.is_cpu() or self._platform.is_cuda_alike() else 1

    def _arguments(self) -> list[str]:
        """Returns pytest options that make the ranks format failures as the user's session does."""
        config, option = self._config, self._config.option
        arguments = [f"--assert={option.assertmode}", f"--tb={option.tbstyle}"]
        arguments += [f"--verbosity={option.verbose}"]
        arguments += ["--showlocals"] * option.showlocals + ["--full-trace"] * option.fulltrace
        arguments += ["--runxfail"] * config.getoption("runxfail", False)
        settings = {
            "python_files": " ".join(config.getini("python_files")),
            "verbosity_assertions": config.get_verbosity(config.VERBOSITY_ASSERTIONS),
        }
        if pytest.version_tuple >= (8, 4):
            settings |= {name: config.getini(name) for name in _FORWARDED_SETTINGS}
        for name, value in settings.items():
            arguments += ["-o", f"{name}={value}"] if value is not None else []
        return arguments
