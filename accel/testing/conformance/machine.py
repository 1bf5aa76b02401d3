"""Describes this machine's hardware and software, for the head of the conformance report."""

import collections
import datetime
import functools
import json
import platform as python

from accel import __version__
from accel.base import host, settings, torch_build
from accel.base.children import run_python
from accel.platforms import registry
from accel.problem import Problem, with_cure

# This prefix marks the child's answer, because a vendor's package may also print to stdout.
_MARK = "accel's facts: "
_ASK = f"import json, {__name__} as m; print({_MARK!r} + json.dumps(m.ask_the_platform()))"


@functools.cache
def describe() -> dict[str, str]:
    """Returns the rows of the report's "Machine" table, as a mapping from label to text."""
    found = registry.current_platform()
    # Use a child process, because describing a device may initialise its driver or crash.
    output, error = run_python(_ASK, 120)
    answer = output.rpartition(_MARK)[2].partition("\n")[0]
    facts = {
        "platform": found.name,
        "backend": found.dist_backend,
        **({"devices": f"unknown: {error}"} if error else json.loads(answer)),
        "processor": host.processor(),
        "system": python.platform(),
        "Python": python.python_version(),
        "torch": str(torch_build.version()),
        "accel": __version__,
        **settings.set_variables(),
        "date": datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%d %H:%M UTC"),
    }
    for name in registry.names():
        if isinstance(reason := registry.unusable_reason(name), Problem):
            facts[f"not checked: {name}"] = with_cure(reason)
    return facts


def ask_the_platform() -> dict[str, str]:
    """Returns the rows for the devices and the platform's details. Runs in a child process."""
    found, devices = registry.current_platform(), collections.Counter[str]()
    for info in map(found.describe_device, range(found.device_count())):
        memory = f"{info.memory / 2**30:.0f} GiB" if info.memory else None
        devices[", ".join(dict.fromkeys(filter(None, [info.name, info.architecture, memory])))] += 1
    return {"devices": "; ".join(f"{n} x {text}" for text, n in devices.items()), **found.details()}
