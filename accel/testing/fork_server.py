"""Starts and controls the fork server, the process from which the ranks of tests are forked.

Forking a process that has already imported torch is about 50 times faster than starting a new
interpreter. pytest's own process cannot be forked safely, because it may have threads or may have
initialised a device driver. The server's own code is in `fork_server_main`.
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

#: A request is (command, process id). The reply is (process id, 0) for FORK, (has exited, exit
#: code) for POLL and END, and (0, 0) for GREET, which only waits for the server to be ready.
MESSAGE = struct.Struct("ii")
GREET, FORK, POLL, END = range(4)

_START_SECONDS = 600
_END_SECONDS = 30


class ForkServer:
    """Starts a fork server, and sends it requests from pytest's process.

    When it is closed or pytest dies, the server kills every worker and the processes they started.
    """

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
                # Only pytest should receive Ctrl-C. It then stops the ranks itself.
                start_new_session=True,
            )
        self._ask(GREET, 0)

    @property
    def is_open(self) -> bool:
        return not self._log.closed and self._process.poll() is None

    def fork(self, files: Sequence[int]) -> int:
        """Forks a worker and returns its process id. `files` are `worker.serve`'s descriptors."""
        return self._ask(FORK, 0, files)[0]

    def exit_code(self, pid: int) -> int | None:
        """Returns a worker's exit code (negative for a signal), or None if it is still running."""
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
                # Closing would not signal end of file if a fork of pytest holds the socket too.
                self._socket.shutdown(socket.SHUT_WR)
            try:
                self._process.wait(_END_SECONDS)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()

    def _ask(self, command: int, pid: int, files: Sequence[int] = ()) -> tuple[int, int]:
        """Sends a request and returns the reply. Closes the server on any error."""
        try:
            socket.send_fds(self._socket, [MESSAGE.pack(command, pid)], files)
            first, second = MESSAGE.unpack(self._socket.recv(MESSAGE.size))
        except (OSError, struct.error) as error:
            output = "" if self._log.closed else self._output()
            self.close()
            raise AccelError(f"the fork server that starts the ranks failed\n{output}") from error
        except BaseException:
            # Otherwise the next request would read this request's reply.
            self.close()
            raise
        return first, second

    def _output(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")
