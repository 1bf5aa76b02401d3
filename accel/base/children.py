"""Runs Python in a child process, for work that may crash, hang or start a driver."""

import signal
import subprocess
import sys
from typing import NamedTuple


class Outcome(NamedTuple):
    """The result of `run_python`."""

    #: What the child wrote to stdout, even if it then failed.
    output: str
    #: One line that says why the child failed, or None if it succeeded.
    error: str | None


def run_python(code: str, seconds: float) -> Outcome:
    """Runs `code` in a new interpreter, and kills it after `seconds`.

    A failure, crash or timeout of the child is returned in the result, not raised.
    """
    # Pass on this process's sys.path, or the child would import from the working directory first.
    path = f"import sys; sys.path[:] = {[str(entry) for entry in sys.path]!r}\n"
    try:
        child = subprocess.run(
            [sys.executable, "-c", path + code],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired as late:
        return Outcome(_text(late.stdout), f"it did not end within {seconds:g} s")
    except OSError as error:
        return Outcome("", str(error))
    code_or_signal, output = child.returncode, _text(child.stdout)
    if code_or_signal < 0:
        return Outcome(output, f"it was killed: {signal.strsignal(-code_or_signal)}")
    last_line = _text(child.stderr).strip().rpartition("\n")[2] or f"exit code {code_or_signal}"
    return Outcome(output, last_line if code_or_signal else None)


def _text(data: bytes | None) -> str:
    return (data or b"").decode(errors="replace")
