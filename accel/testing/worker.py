"""A rank's process. It calls each function that it is sent, and says how that ended."""

import faulthandler
import os
import signal
import sys
import time
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch

from ..collectives import api as collectives  # noqa: F401 - imported once, in the nursery
from . import pickling

#: How many descriptors `serve` takes.
FILES = 4
#: Makes a worker write its threads' stacks, even while one of them holds the GIL.
STACKS_SIGNAL = signal.SIGUSR2

#: The test that the nursery is, through which pytest's formatting is reached.
item: pytest.Function


class Outcome(NamedTuple):
    value: Any = None
    #: What was raised, or a stand-in if that cannot be pickled.
    error: BaseException | None = None
    trace: str = ""
    #: time.monotonic(), which all processes of a host share.
    ended: float = 0.0
    #: Set if the process ended rather than answer. Negative for a signal.
    exit_code: int | None = None

    @property
    def is_failure(self) -> bool:
        return self.error is not None or self.exit_code is not None


def serve(channel: int, stdout: int, stderr: int, stacks: int) -> None:
    for descriptor, standard in ((stdout, 1), (stderr, 2)):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    for descriptor in (channel, stacks):
        os.set_inheritable(descriptor, False)
    faulthandler.enable(stacks)
    faulthandler.register(STACKS_SIGNAL, stacks)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    # As in processes that were started apart. Equal random numbers would hide a missing broadcast.
    torch.default_generator.seed()
    np.random.seed()

    pipe, pid = Connection(channel), os.getpid()
    os.register_at_fork(after_in_child=pipe.close)
    while True:
        try:
            request = pipe.recv_bytes()
        except (EOFError, OSError):
            return
        reply = _answer(request)
        if os.getpid() != pid:  # a test has forked, and let its child return
            return
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream is not None and not stream.closed:
                stream.flush()
        pipe.send_bytes(reply)


def settle(environment: Mapping[str, str], path: list[str], cores: int) -> None:
    """Makes a new worker resemble a process that pytest has just started."""
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = path
    threads = environment.get("OMP_NUM_THREADS", "")
    torch.set_num_threads(max(1, int(threads) if threads.isdecimal() else cores))


def _answer(request: bytes) -> bytes:
    try:
        function, arguments = pickling.unpack(request)
        return pickling.pack(Outcome(function(*arguments), ended=time.monotonic()))
    except BaseException as error:
        ended, trace = time.monotonic(), traceback.format_exc()
        return pickling.pack(Outcome(None, _portable(error), trace, ended))


def _portable(error: BaseException) -> BaseException:
    """The error, or else one of the nearest of its classes that can be pickled."""
    if pickling.obstacle(error) is None:
        return error
    for kind in type(error).__mro__:
        try:
            stand_in: BaseException = kind(str(error))
        except Exception:
            continue
        if pickling.obstacle(stand_in) is None:
            return stand_in
    return BaseException(type(error).__name__)
