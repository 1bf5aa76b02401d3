"""The fork server's program: imports the slow modules once, then forks workers on request.

The server runs as the only test of a private pytest session. Workers inherit that session, which
gives them pytest's assertion rewriting, comparison diffs and traceback formatting.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence

import pytest

from ..base import torch_internals
from . import hardware, worker
from .fork_server import END, FORK, GREET, MESSAGE
from .options import ignore_the_users_pytest

# pytest plugins to disable. Most would intercept the workers' logs, warnings and stack dumps, which
# the user's pytest session must report instead.
_UNWANTED = "cacheprovider faulthandler logging threadexception unraisableexception warnings"
_PR_SET_PDEATHSIG = 1


def main() -> None:
    descriptor, arguments, preload = json.loads(sys.argv.pop())
    ignore_the_users_pytest()
    bare = ["-c", os.devnull, "--rootdir", os.getcwd(), "--noconftest", "-s", "--color=no"]
    bare += [f"-pno:{name}" for name in _UNWANTED.split()]
    server = _Server(socket.socket(fileno=descriptor), preload)
    sys.exit(pytest.main([*bare, *arguments], plugins=[server]))


class _Server:
    """A pytest plugin that replaces collection with a single test, which serves requests."""

    def __init__(self, channel: socket.socket, preload: Sequence[str]) -> None:
        self._channel, self._preload = channel, preload
        self._running: set[int] = set()
        self._exit_codes: dict[int, int] = {}

    def pytest_collection(self, session: pytest.Session) -> bool:
        worker.item = pytest.Function.from_parent(session, name="server", callobj=self._serve)
        session.items = [worker.item]
        return True

    def _serve(self) -> None:
        parent = os.getppid()
        # The project's marks are registered in the user's pytest session, but not in this one.
        warnings.simplefilter("ignore", pytest.PytestUnknownMarkWarning)
        for name in self._preload:
            _preload(name)
        # Otherwise a worker's first garbage collection would trigger copy-on-write of every page.
        gc.freeze()
        try:
            for command, pid, files in self._requests(parent):
                if command == FORK:
                    reply = self._fork(files), 0
                elif command == END:
                    reply = 1, self._end(pid)
                elif command == GREET:
                    reply = 0, 0
                else:
                    reply = self._poll(pid)
                self._channel.sendall(MESSAGE.pack(*reply))
        finally:
            for pid in self._running:
                _kill_group(pid)
            for pid in self._running:
                os.waitpid(pid, 0)
        # Skip interpreter shutdown, which takes half a second with torch loaded.
        os._exit(0)

    def _requests(self, parent: int) -> Iterator[tuple[int, int, list[int]]]:
        """Yields (command, process id, descriptors) until pytest closes the socket or dies."""
        # End of file is not enough: a fork of pytest may keep the socket open after pytest dies.
        while os.getppid() == parent:
            if select.select([self._channel], [], [], 0.5)[0]:
                message, files, _, _ = socket.recv_fds(self._channel, MESSAGE.size, worker.FILES)
                if not message:
                    return
                command, pid = MESSAGE.unpack(message)
                yield command, pid, files

    def _fork(self, files: Sequence[int]) -> int:
        """Forks a worker that leads its own process group, and returns its process id."""
        pid = os.fork()
        if pid == 0:
            code = 1
            try:
                os.setpgid(0, 0)
                self._channel.close()
                if sys.platform == "linux":
                    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                worker.serve(*files)
                code = 0
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(code)
        with contextlib.suppress(OSError):
            # Both parent and child set the process group, because either may run first.
            os.setpgid(pid, pid)
        self._running.add(pid)
        for descriptor in files:
            os.close(descriptor)
        return pid

    def _poll(self, pid: int) -> tuple[int, int]:
        """Returns (1, exit code) if the worker has exited, or (0, 0) if it is still running."""
        if pid in self._running:
            found, status = os.waitpid(pid, os.WNOHANG)
            if not found:
                return 0, 0
            # Kill the worker's children at once, before the system can reuse its process id.
            _kill_group(pid)
            self._running.remove(pid)
            self._exit_codes[pid] = os.waitstatus_to_exitcode(status)
        return 1, self._exit_codes[pid]

    def _end(self, pid: int) -> int:
        """Kills a worker's process group, and returns the worker's exit code."""
        if pid not in self._running:
            return self._exit_codes.pop(pid)
        _kill_group(pid)
        self._running.remove(pid)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _preload(name: str) -> None:
    """Imports a module, and exits if the import fails or initialises a device driver.

    A forked process cannot use a driver that its parent initialised. A throwaway fork checks this.
    """
    try:
        importlib.import_module(name)
    except Exception as error:
        pytest.exit(f"accel_preload names {name}, which fails to import: {error!r}")
    if (pid := os.fork()) == 0:
        try:
            os._exit(any(map(torch_internals.is_in_bad_fork, hardware.device_types())))
        finally:
            os._exit(0)
    if os.waitpid(pid, 0)[1]:
        pytest.exit(
            f"accel_preload names {name}, whose import starts a driver, which forks cannot use"
        )


def _kill_group(pid: int) -> None:
    # Also signal the worker directly, in case it has left its process group.
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
