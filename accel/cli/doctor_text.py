"""Formats the report of `accel doctor` as text."""

import textwrap
from typing import Any

_INDENT = " " * 4


def to_text(report: dict[str, Any]) -> str:
    torch = report["torch"]
    lines = [
        f"accel {report['accel']}, Python {report['python']},"
        f" torch {torch['version'] or 'not installed'}",
        f"Platform: {report['platform'] or 'none; see below'}",
        f"Launcher: {_launcher(report['launcher'])}",
    ]
    if report["settings"]:
        lines.append(f"Settings: {_assignments(report['settings'])}")
    lines.append("")
    for name, entry in report["platforms"].items():
        lines += _platform(name, entry)
    lines += ["", "Problems:" if report["problems"] else "No problems found."]
    for problem in report["problems"]:
        lines += [f"  - {problem['problem']}", f"{_INDENT}Cure: {problem['cure']}"]
    if check := report.get("check"):
        first, _, rest = check["summary"].partition("\n")
        lines += ["", f"Self-test {'passed' if check['passed'] else 'FAILED'}: {first}"]
        lines += textwrap.indent(rest, _INDENT).splitlines()
    return "\n".join(lines)


def _launcher(launch: dict[str, Any] | None) -> str:
    if launch is None:
        return "unreadable; see below"
    if launch["launcher"] is None:
        return "none"
    master = f"{launch['master_addr'] or '(no address)'}:{launch['master_port'] or '(no port)'}"
    return (
        f"{launch['launcher']}, rank {launch['rank']} of {launch['world_size']},"
        f" local rank {launch['local_rank']}, master {master}"
    )


def _platform(name: str, entry: dict[str, Any]) -> list[str]:
    lines = []
    if entry["details"]:
        lines.append("; ".join(f"{key}: {value}" for key, value in entry["details"].items()))
    if entry["masks"]:
        lines.append(_assignments(entry["masks"]))
    lines += map(_device, entry["devices"])
    if entry["attention"]:
        listed = (f"{name} ({why})" if why else name for name, why in entry["attention"].items())
        lines.append(f"attention: {', '.join(listed)}")
    state = f"available, with {entry.get('backend')}" if entry["available"] else entry["reason"]
    return [f"{name}: {state}", *(_INDENT + line for line in lines)]


def _device(device: dict[str, Any]) -> str:
    facts = [
        device["name"],
        device["architecture"] != device["name"] and device["architecture"],
        device["memory"] and f"{device['memory'] / 2**30:.1f} GiB",
        device["fp8_dtype"],
    ]
    physical = "" if device["physical"] == device["index"] else f" (physical {device['physical']})"
    return f"device {device['index']}{physical}: {', '.join(filter(None, facts))}"


def _assignments(variables: dict[str, str]) -> str:
    return " ".join(f"{name}={value!r}" for name, value in variables.items())
