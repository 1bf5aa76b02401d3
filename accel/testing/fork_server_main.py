"""The nursery's program: imports what is slow to import, and forks a worker whenever asked.

It does so as the one test of a pytest session of its own. Workers inherit that session, so pytest
rewrites their assertions, explains their comparisons and formats their tracebacks.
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

# These would act on what the workers print, log and warn, which is for the real session to do.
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
    def __init__(self, channel: socket.socket, preload: Sequence[str]) -> None:
        self._channel, self._preload = channel, preload
        self._running: set[int] = set()
        self._exit_codes: dict[int, int] = {}

    def pytest_collection(self, session: pytest.Session) -> bool:
        worker.item = pytest.Function.from_parent(session, name="nursery", callobj=self._serve)
        session.items = [worker.item]
        return True

    def _serve(self) -> None:
        parent = os.getppid()
        warnings.simplefilter("ignore", pytest.PytestUnknownMarkWarning)  # unknown only here
        for name in self._preload:
            _preload(name)
        gc.freeze()  # or each worker's first collection would copy every page
        try:
            for verb, pid, files in self._requests(parent):
                if verb == FORK:
                    reply = self._fork(files), 0
                elif verb == END:
                    reply = 1, self._end(pid)
                elif verb == GREET:
                    reply = 0, 0
                else:
                    reply = self._poll(pid)
                self._channel.sendall(MESSAGE.pack(*reply))
        finally:
            for pid in self._running:
                _kill_group(pid)
            for pid in self._running:
                os.waitpid(pid, 0)
        os._exit(0)  # finalising torch takes half a second

    def _requests(self, parent: int) -> Iterator[tuple[int, int, list[int]]]:
        # If pytest is killed, a process that it forked may keep the channel open.
        while os.getppid() == parent:
            if select.select([self._channel], [], [], 0.5)[0]:
                message, files, _, _ = socket.recv_fds(self._channel, MESSAGE.size, worker.FILES)
                if not message:
                    return
                verb, pid = MESSAGE.unpack(message)
                yield verb, pid, files

    def _fork(self, files: Sequence[int]) -> int:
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
            os.setpgid(pid, pid)  # whichever of the two comes first
        self._running.add(pid)
        for descriptor in files:
            os.close(descriptor)
        return pid

    def _poll(self, pid: int) -> tuple[int, int]:
        if pid in self._running:
            found, status = os.waitpid(pid, os.WNOHANG)
            if not found:
                return 0, 0
            _kill_group(pid)  # now, before the id can pass to another process
            self._running.remove(pid)
            self._exit_codes[pid] = os.waitstatus_to_exitcode(status)
        return 1, self._exit_codes[pid]

    def _end(self, pid: int) -> int:
        if pid not in self._running:
            return self._exit_codes.pop(pid)
        _kill_group(pid)
        self._running.remove(pid)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _preload(name: str) -> None:
    try:
        importlib.import_module(name)
    except Exception as error:
        pytest.exit(f"accel_preload names {name}, which fails to import: {error!r}")
    if (pid := os.fork()) == 0:
        try:
            os._exit(any(map(torch_internals.is_cut_off_by_fork, hardware.device_types())))
        finally:
            os._exit(0)
    if os.waitpid(pid, 0)[1]:
        pytest.exit(
            f"accel_preload names {name}, whose import starts a driver: forks cannot use it"
        )


def _kill_group(pid: int) -> None:
    # The worker itself too, in case it has left its group.
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
