"""`accel conformance`: runs the suite in `accel.testing.conformance`, and writes its reports."""

import argparse
import importlib.util
import os
import signal
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from ..base import settings
from ..errors import AccelError
from ..platforms import registry
from .bench_options import positive

# The default world sizes. 3 tests MEAN with an inexact division. 5 tests the order of summation,
# since accel's pairwise tree differs from a left-to-right sum only from 4 ranks up.
_SIZES = (2, 3, 5)
_MAX_RANKS = 8


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--platform", help="check this platform, and fail if it is unusable")
    parser.add_argument(
        "-n",
        "--ranks",
        type=lambda text: sorted({positive(part.strip()) for part in text.split(",")}),
        help=f"numbers of ranks, such as 2,8 (default: 2,3,5 and all devices, up to {_MAX_RANKS})",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default="accel-conformance",
        help="the folder for report.md and junit.xml (default: %(default)s)",
    )
    parser.add_argument("-k", metavar="WORDS", help="run only matching checks, like pytest -k")
    parser.add_argument(
        "--timeout", type=positive, default=600, help="seconds per check (default: %(default)s)"
    )


def run(options: argparse.Namespace) -> int:
    if importlib.util.find_spec("pytest") is None:
        raise AccelError("the conformance suite needs pytest: pip install 'accel-hal[testing]'")
    if options.platform is not None:
        # Reject a misspelt name before `_prepare` deletes the previous reports.
        registry.get_platform(options.platform)
    _prepare(options.out)
    if options.platform and (reason := registry.why_not(options.platform)):
        raise AccelError(reason)
    # Pin the platform, so that no rank can fall back to a different one.
    os.environ[settings.PLATFORM] = options.platform or registry.current_platform().name
    if problems := settings.problems():
        raise AccelError("; ".join(problems))
    # The checks expect lossless results by default, so replace a lossy ACCEL_QUICK_REDUCE.
    if settings.quick_reduce().codec is not None:
        os.environ[settings.QUICK_REDUCE] = "fp"
    return _run_suite(options)


def _prepare(folder: Path) -> None:
    """Creates the output folder, checks that it is writable, and deletes old reports.

    This runs before the checks, so an old report can never be mistaken for this run's.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        for name in ("report.md", "junit.xml"):
            (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise AccelError(f"cannot write the reports to {folder}: {error.strerror}") from error


def _run_suite(options: argparse.Namespace) -> int:
    import pytest

    from ..testing.conformance import report
    from ..testing.options import ignore_the_users_pytest

    platform = registry.current_platform()
    sizes = options.ranks or sorted({*_SIZES, max(2, min(platform.device_count(), _MAX_RANKS))})
    suite, out = Path(report.__file__).parent, options.out.resolve()
    ignore_the_users_pytest()
    arguments = [str(suite), "-c", os.devnull, f"--rootdir={suite}", f"--confcutdir={suite}"]
    arguments += ["-p", "accel.testing.plugin", "-p", "no:cacheprovider", "-q", "-rN", "--tb=short"]
    arguments += [f"--accel-timeout={options.timeout}"]
    arguments += [f"--accel-max-ranks={max(sizes)}", "--accel-max-groups=1"]
    arguments += [f"--junitxml={out / 'junit.xml'}", "-o", "junit_family=xunit1"]
    arguments += ["-o", "junit_suite_name=accel-conformance", "-W", "ignore:ComplexHalf"]
    arguments += ["-k", (options.k or "").replace("-", "_")]

    results = report.Report(sizes, options.k)
    # Treat SIGTERM like Ctrl-C, so that a run that hits a scheduler's time limit still has a
    # report.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    code = pytest.main(arguments, plugins=[results])
    if code == pytest.ExitCode.USAGE_ERROR or not results.count():
        (out / "junit.xml").unlink(missing_ok=True)
        raise AccelError("no check has run")
    if not results.has_passed() and not results.count()["FAILED"]:
        _mark_incomplete(out / "junit.xml")
    (out / "report.md").write_text(text := results.text(), encoding="utf-8")
    print(f"\n{text}\nThe reports are in {options.out}.")
    return int(code != pytest.ExitCode.OK or not results.has_passed())


def _mark_incomplete(junit: Path) -> None:
    """Adds an error to the JUnit file of a run that was interrupted or skipped every check.

    The file lists only the checks that were reached, so it would otherwise look like a pass.
    """
    tree = ElementTree.parse(junit)
    for suite in tree.iter("testsuite"):
        case = ElementTree.SubElement(suite, "testcase", name="the run is complete", time="0")
        ElementTree.SubElement(case, "error", message="it was interrupted, or skipped every check")
        for count in ("tests", "errors"):
            suite.set(count, str(int(suite.get(count, 0)) + 1))
    tree.write(junit, encoding="utf-8", xml_declaration=True)
