"""Simulates a user's project, which has installed accel's wheel and runs pytest by itself."""

import textwrap
import time
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

PLUGIN = ("-p", "accel.testing.plugin")
#: `Project.write` starts every file with this.
IMPORTS = """\
import os, signal, sys, time, pathlib, pytest
mark = pytest.mark
"""


class Case(NamedTuple):
    """The result of one test, as recorded in a JUnit report."""

    #: "passed", "failure", "error" or "skipped".
    outcome: str
    message: str
    #: The failure's text, followed by the captured output.
    text: str
    seconds: float
    properties: list


def read_junit(path):
    """Returns the `Case`s of a JUnit report, by the test's name without its "test_" prefix."""
    cases = {}
    for case in ElementTree.parse(path).iter("testcase"):
        verdict = next((e for e in case if e.tag in ("failure", "error", "skipped")), None)
        outcome, message = (
            ("passed", "") if verdict is None else (verdict.tag, verdict.get("message"))
        )
        properties = [(e.get("name"), e.get("value")) for e in case.iter("property")]
        text, name = "".join(case.itertext()), case.get("name", "").removeprefix("test_")
        cases[name] = Case(outcome, message, text, float(case.get("time")), properties)
    return cases


class Project:
    """A temporary folder in which pytest runs as a subprocess. The `project` fixture makes one.

    `programs` is the `bin` folder of the environment that has the wheel.
    """

    def __init__(self, pytester, programs, monkeypatch):
        self.path, self._pytester, self._python = pytester.path, pytester, programs / "python"
        monkeypatch.delenv("PYTHONPATH", raising=False)
        for name in ("PYTEST_XDIST_WORKER", "PYTEST_XDIST_WORKER_COUNT"):
            monkeypatch.delenv(name, raising=False)

    def write(self, source, name="test_it.py"):
        """Writes the file `name`, which holds IMPORTS and then the dedented `source`."""
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(IMPORTS + textwrap.dedent(source))

    def command(self, *options):
        """Returns the command line that runs pytest with `options` and writes junit.xml."""
        junit = ["--junitxml=junit.xml", "-o", "junit_logging=all", "-o", "junit_family=xunit1"]
        return [self._python, "-m", "pytest", f"--basetemp={self.path / 'tmp'}", *junit, *options]

    def run(self, *options, plugin=PLUGIN):
        """Runs pytest to its end. Returns pytester's result, with `cases` from `read_junit`.

        Pass `plugin=()` to leave accel's plugin off the command line.
        """
        (junit := self.path / "junit.xml").unlink(missing_ok=True)
        result = self._pytester.run(*self.command(*plugin, *options), timeout=400)
        result.cases = read_junit(junit) if junit.exists() else {}
        return result

    def start(self, *options):
        """Starts pytest without waiting, and returns the process. Its output goes to "log"."""
        log = (self.path / "log").open("w")
        with log:
            return self._pytester.popen(self.command(*PLUGIN, *options), stdout=log, stderr=log)

    def pids(self):
        """Returns the pid N of each process that has created a file `pid-N` in the project."""
        return [int(path.name[4:]) for path in self.path.glob("pid-*")]


def outcomes(result):
    """Returns each test's outcome by name, for a result of `Project.run`."""
    return {name: case.outcome for name, case in result.cases.items()}


def is_running(pid):
    """Returns whether the process exists and is not a zombie."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def until(condition, seconds=60):
    """Polls until `condition()` is true. Fails the test if that takes more than `seconds`."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
