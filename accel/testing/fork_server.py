"""The process that ranks are forked from, as pytest sees it. `fork_server_main` is its program.

A fork of a process that has imported torch starts in a fiftieth of the time of a new interpreter.
pytest's own process will not do for that: it may have threads, or have started a driver.
"""

import json
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..errors import AccelError

#: A request is a verb and a process id. A reply is two numbers too.
MESSAGE = struct.Struct("ii")
GREET, FORK, POLL, END = range(4)

_START_SECONDS = 600
_END_SECONDS = 30


class ForkServer:
    """Ends every rank, and whatever the ranks started, when it is closed or pytest dies."""

    def __init__(
        self,
        pytest_arguments: Sequence[str],
        preload: Sequence[str],
        environment: Mapping[str, str],
        folder: Path,
    ) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_START_SECONDS)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - `close` closes it
        path = [str(entry) for entry in sys.path]
        main = f"{__package__}.fork_server_main"
        program = f"import sys; sys.path[:] = {path!r}; from {main} import main; main()"
        options = json.dumps([theirs.fileno(), pytest_arguments, preload])
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", program, options],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=environment,
                cwd=folder,
                start_new_session=True,  # Ctrl-C is for pytest, which then ends the ranks
            )
        self._ask(GREET, 0)

    @property
    def is_open(self) -> bool:
        return not self._log.closed and self._process.poll() is None

    def fork(self, files: Sequence[int]) -> int:
        """Starts a worker on these descriptors, and returns its process id."""
        return self._ask(FORK, 0, files)[0]

    def exit_code(self, pid: int) -> int | None:
        """None while it runs. Negative for a signal."""
        has_ended, code = self._ask(POLL, pid)
        return code if has_ended else None

    def end(self, pid: int) -> None:
        """Kills a worker and its process group, and waits for the worker."""
        if self.is_open:
            self._ask(END, pid)

    def close(self) -> None:
        if self._log.closed:
            return
        self._log.close()
        with self._socket:
            if self._process.poll() is None:
                self._socket.shutdown(socket.SHUT_WR)  # a fork of pytest may hold a copy
            try:
                self._process.wait(_END_SECONDS)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()

    def _ask(self, verb: int, pid: int, files: Sequence[int] = ()) -> tuple[int, int]:
        try:
            socket.send_fds(self._socket, [MESSAGE.pack(verb, pid)], files)
            first, second = MESSAGE.unpack(self._socket.recv(MESSAGE.size))
        except (OSError, struct.error) as error:
            output = "" if self._log.closed else self._output()
            self.close()
            raise AccelError(f"the process that starts the ranks has failed\n{output}") from error
        except BaseException:
            self.close()  # the reply would be taken for that to the next request
            raise
        return first, second

    def _output(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")
