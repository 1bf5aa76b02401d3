"""Runs Python in a child process, for work that may crash, hang or start a driver."""

import signal
import subprocess
import sys


def run_python(code: str, seconds: float) -> tuple[str, str | None]:
    """Runs `code` in a new interpreter, and kills it after `seconds`. Returns (output, error).

    `output` is what the child wrote to stdout, even if it then failed. `error` is one line that
    says why the child failed, crashed or timed out, or None if it succeeded.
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
        return _text(late.stdout), f"it did not end within {seconds:g} s"
    except OSError as error:
        return "", str(error)
    code_or_signal, output = child.returncode, _text(child.stdout)
    if code_or_signal < 0:
        return output, f"it was killed: {signal.strsignal(-code_or_signal)}"
    last_line = _text(child.stderr).strip().rpartition("\n")[2] or f"exit code {code_or_signal}"
    return output, last_line if code_or_signal else None


def _text(data: bytes | None) -> str:
    return (data or b"").decode(errors="replace")
