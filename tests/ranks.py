"""Worker processes that a test drives one step at a time, and may stop or kill."""

import multiprocessing
import os
import pickle
import signal
import time
import traceback
from typing import NamedTuple

import torch

import accel
import accelerators
from accel import host, rendezvous
from accel.launcher import launch_environment

PATIENCE = 120

# Forking from a process that has imported torch takes a fiftieth of the time of a fresh start.
_starter = multiprocessing.get_context("forkserver")
_SLOW_TO_IMPORT = (
    "pytest hypothesis.strategies sklearn.datasets torch._dynamo torch.distributed.fsdp"
)
_starter.set_forkserver_preload([*_SLOW_TO_IMPORT.split(), "accel.collectives"])


class Outcome(NamedTuple):
    value: object
    error: BaseException | None
    trace: str
    #: time.monotonic(), which all processes of a host share.
    ended: float


class Ranks:
    """`size` processes with a launcher's environment, which have called `accel.init` by default.

    `transport` is "shm", "gloo" or an accelerator. On one of those, once `init` has been called for
    them, new tensors and those in a function's arguments are on the device. `hosts`, a letter per
    rank, makes the ranks believe that they are on those hosts.
    """

    def __init__(self, size, transport=None, *, env=None, init=True, timeout=60, hosts=None):
        self.size, self.transport = size, transport
        self._server = rendezvous.serve("127.0.0.1", 0)
        self._pipes, self.processes = [], []
        try:
            for rank in range(size):
                environment = launch_environment(rank, size, "127.0.0.1", self._server.port)
                if transport in accelerators.PLATFORMS:
                    environment |= accelerators.environment(transport, rank)
                elif transport:
                    environment["ACCEL_CPU_TRANSPORT"] = transport
                ours, theirs = _starter.Pipe()
                process = _starter.Process(target=_serve, args=(theirs, environment | (env or {})))
                process.start()
                theirs.close()
                self._pipes.append(ours)
                self.processes.append(process)
            if transport in accelerators.PLATFORMS:
                self.run(_install, transport)
            if hosts:
                self.run(_move_to_host, hosts)
            if init:
                self.run(_init, transport, timeout)
        except BaseException:
            self.close()
            raise

    def start(self, fn, *args, on=None):
        """Begins `fn(rank, *args)` on the ranks `on`, by default all."""
        for rank in self._select(on):
            self._pipes[rank].send_bytes(pickle.dumps((fn, (rank, *args))))

    def outcomes(self, on=None):
        results = []
        for rank in self._select(on):
            causes = "".join(result.trace for result in results)
            assert self._pipes[rank].poll(PATIENCE), f"rank {rank} hangs\n{causes}"
            results.append(pickle.loads(self._pipes[rank].recv_bytes()))
        return results

    def run(self, fn, *args, on=None):
        """Each rank's result. Fails if any rank raised."""
        self.start(fn, *args, on=on)
        outcomes = self.outcomes(on)
        failures = [
            f"rank {rank}:\n{outcome.trace}"
            for rank, outcome in zip(self._select(on), outcomes, strict=True)
            if outcome.error is not None
        ]
        assert not failures, "\n".join(failures)
        return [outcome.value for outcome in outcomes]

    def errors(self, fn, *args, on=None):
        """What each rank raised, or None."""
        self.start(fn, *args, on=on)
        return [outcome.error for outcome in self.outcomes(on)]

    def signal(self, rank, number):
        os.kill(self.processes[rank].pid, number)

    def interrupt(self, rank):
        """Presses Ctrl-C on a busy rank, and returns the seconds until it was raised there."""
        pressed = time.monotonic()
        self.signal(rank, signal.SIGINT)
        (outcome,) = self.outcomes([rank])
        assert type(outcome.error) is KeyboardInterrupt, outcome.trace
        return outcome.ended - pressed

    def close(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        for pipe in self._pipes:
            pipe.close()
        self._server = None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def _select(self, on):
        return range(self.size) if on is None else on


def _install(rank, transport):
    accelerators.install(transport)


def _move_to_host(rank, hosts):
    host.identity = lambda: hosts[rank]


def _init(rank, transport, timeout):
    ctx = accel.init(timeout=timeout)
    if transport in accelerators.PLATFORMS:
        assert ctx.platform.name == accelerators.PLATFORMS[transport]
        torch.set_default_device(ctx.device)
        assert accel.explain(torch.zeros(1)).reducer == ctx.platform.dist_backend
    elif transport:
        assert accel.explain(torch.zeros(1)).reducer == transport
    if transport == "gloo" and rank % 2 == 0:
        from accel.backends.cpu.link import Link  # not preloaded: tests hide the extension

        # Ranks spin only where cores are plenty. Half of them always do, so both ways are tested.
        Link.of(torch.distributed.group.WORLD).spin_seconds = 0.0005


def _device():
    return torch.empty(0).device.type


def _call_on_device(fn, args):
    return accelerators.moved(fn(*accelerators.moved(args, _device())), "cpu")


def _portable(error):
    """pytest's own failures cannot be pickled, nor can the compiler's."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return AssertionError(str(error))


def _serve(pipe, environment):
    for name in [name for name in os.environ if name.startswith("ACCEL_")]:
        del os.environ[name]
    os.environ.update(environment)
    torch.set_num_threads(1)
    while True:
        try:
            fn, args = pickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        try:
            value = fn(*args) if _device() == "cpu" else _call_on_device(fn, args)
            outcome = Outcome(value, None, "", time.monotonic())
        except BaseException as error:
            ended = time.monotonic()
            outcome = Outcome(None, _portable(error), traceback.format_exc(), ended)
        pipe.send_bytes(pickle.dumps(outcome))
        outcome = value = None
