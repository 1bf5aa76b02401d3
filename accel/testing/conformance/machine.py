"""The hardware and the software that a report is about."""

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

# A vendor's package may print, as it loads and as it exits.
_MARK = "accel's facts: "
_ASK = f"import json, {__name__} as m; print({_MARK!r} + json.dumps(m.ask_the_platform()))"


@functools.cache
def describe() -> dict[str, str]:
    found = registry.current_platform()
    # In a child, because describing a device may start its driver, or crash.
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
        **settings.in_force(),
        "date": datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%d %H:%M UTC"),
    }
    for name in registry.names():
        if isinstance(reason := registry.unusable_reason(name), Problem):
            facts[f"not checked: {name}"] = with_cure(reason)
    return facts


def ask_the_platform() -> dict[str, str]:
    found, devices = registry.current_platform(), collections.Counter[str]()
    for info in map(found.describe_device, range(found.device_count())):
        memory = f"{info.memory / 2**30:.0f} GiB" if info.memory else None
        devices[", ".join(dict.fromkeys(filter(None, [info.name, info.architecture, memory])))] += 1
    return {"devices": "; ".join(f"{n} x {text}" for text, n in devices.items()), **found.details()}
