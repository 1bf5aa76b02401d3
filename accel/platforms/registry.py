"""The table of platforms, and the choice among them."""

import functools
import importlib
from collections.abc import Callable, Iterator, Mapping
from importlib import metadata

from ..base import log, settings
from ..errors import PlatformError
from ..problem import Problem, with_cure
from .platform import Platform

ENTRY_POINT_GROUP = "accel.platforms"

# In order of preference. Import strings keep a vendor's code unloaded until it is asked for.
_BUILT_IN = {
    "cuda": "accel.backends.cuda:CudaPlatform",
    "rocm": "accel.backends.rocm:RocmPlatform",
    "npu": "accel.backends.npu:NpuPlatform",
    "cpu": "accel.backends.cpu:CpuPlatform",
}

_registered: dict[str, str | type[Platform]] = {}
_loaded: dict[str, Platform] = {}
_ruled_out: dict[str, Problem] = {}


def register_platform(name: str, platform: str | type[Platform]) -> None:
    """Adds a platform, preferred over the built-in ones wherever it is usable.

    `platform` is a `Platform` subclass or a "module:Class" string, imported when first needed.
    """
    name = name.lower()
    is_class = isinstance(platform, type) and issubclass(platform, Platform)
    if not is_class and not (isinstance(platform, str) and ":" in platform):
        raise TypeError(f"expected a Platform subclass or a 'module:Class' string: {platform!r}")
    if _spelling(_table().get(name, platform)) != _spelling(platform):
        raise PlatformError(f"a platform named {name!r} is already registered")
    if name not in _BUILT_IN:
        _registered[name] = platform


def get_platform(name: str) -> Platform:
    """The platform with that name, usable or not."""
    name = name.lower()
    table = _table()
    if name not in table:
        raise PlatformError(f"unknown platform {name!r}: use one of {', '.join(table)}")
    if name in _ruled_out:
        raise PlatformError(_ruled_out[name])
    if name not in _loaded:
        _loaded[name] = _load(name, table[name])
    return _loaded[name]


def current_platform() -> Platform:
    """The platform that ACCEL_PLATFORM names, or else the first usable one."""
    forced = settings.forced_platform()
    if forced is None:
        return find_platform(lambda platform: True, "this machine")
    if reason := why_not(forced):
        raise PlatformError(f"ACCEL_PLATFORM={forced}: {reason}")
    return get_platform(forced)


def find_platform(serves: Callable[[Platform], bool], wanted: str) -> Platform:
    """The first usable platform that `serves`. `wanted` says what for, in the error."""
    reasons = []
    for name in _in_order_of_preference():
        platform = _try_loading(name)
        if platform is not None and not serves(platform):
            continue
        reason = unusable_reason(name)
        if reason is None:
            return get_platform(name)
        if isinstance(reason, Problem) and reason.fatal:
            raise PlatformError(_unusable(name, reason))
        reasons.append(_unusable(name, reason))
    raise PlatformError("; ".join([f"accel has no usable platform for {wanted}", *reasons]))


def platform_for(device_type: str) -> Platform:
    return find_platform(lambda found: found.device_type == device_type, f"{device_type} tensors")


def platform_of_tensors(device_type: str) -> Platform:
    """`platform_for`, remembered: a device that has had a tensor stays usable."""
    return _remembered(device_type, settings.forced_platform(), len(_registered))


@functools.cache
def _remembered(device_type: str, *what_it_depends_on: object) -> Platform:
    return platform_for(device_type)


def serves_device_type(device_type: str) -> bool:
    serving = [platform for platform in platforms() if platform.device_type == device_type]
    return any(unusable_reason(platform.name) is None for platform in serving)


def names() -> list[str]:
    return list(_table())


def platforms() -> list[Platform]:
    """Those that load, usable or not."""
    return list(filter(None, map(_try_loading, names())))


def registered() -> dict[str, str | type[Platform]]:
    """What `register_platform` has been given."""
    return dict(_registered)


def why_not(name: str) -> str | None:
    """For a user who insists on a platform: why it cannot be had, with the cure."""
    reason = unusable_reason(name.lower())
    return None if reason is None else _unusable(name.lower(), reason)


def unusable_reason(name: str) -> str | None:
    """The platform's own reason, or what went wrong in asking for it."""
    if name in _ruled_out:
        return _ruled_out[name]
    try:
        return get_platform(name).unusable_reason()
    except PlatformError as error:
        reason = str(error)
    except Exception as error:
        reason = f"its detection raised {error!r}"
    if name not in _table():
        return reason
    log.warn_once(f"accel passes over the platform {name!r}: {reason}")
    return Problem(reason, f"Mend or uninstall what the platform {name!r} needs.")


def rule_out(name: str, reason: Problem) -> None:
    """Keeps this process from loading a platform that would crash it."""
    _ruled_out[name] = reason


def plugin_problems() -> list[Problem]:
    """Installed plugins that are not in the table."""
    return _plugins()[1]


def _table() -> dict[str, str | type[Platform]]:
    plugins = {name: target for name, target in _plugins()[0].items() if name not in _registered}
    return {**_registered, **plugins, **_BUILT_IN}


@functools.cache
def _plugins() -> tuple[Mapping[str, str], list[Problem]]:
    found: dict[str, str] = {}
    problems = []
    try:
        entries = metadata.entry_points(group=ENTRY_POINT_GROUP)
    except Exception as error:  # any installed package's metadata may be damaged
        text = f"the installed packages' entry points cannot be read: {error!r}"
        problems.append(Problem(text, "Reinstall the package whose entry_points.txt is damaged."))
        entries = metadata.EntryPoints()
    for name, target in sorted({(entry.name.lower(), entry.value) for entry in entries}):
        if name in _BUILT_IN or name in found:
            text = f"the plugin {target} is ignored: the platform name {name!r} is taken"
            problems.append(Problem(text, "Update or uninstall the package that provides it."))
        else:
            found[name] = target
    for problem in problems:
        log.warn_once(f"accel: {problem}")
    return found, problems


def _in_order_of_preference() -> Iterator[str]:
    forced = settings.forced_platform()
    if forced is not None:
        yield current_platform().name
    yield from (name for name in _table() if name != forced)


def _try_loading(name: str) -> Platform | None:
    try:
        return get_platform(name)
    except PlatformError:
        return None


def _load(name: str, target: str | type[Platform]) -> Platform:
    try:
        if isinstance(target, str):
            module, _, attribute = (part.strip() for part in target.partition(":"))
            platform = getattr(importlib.import_module(module), attribute)()
        else:
            platform = target()
    except (Exception, SystemExit) as error:
        message = f"{_spelling(target)} failed to load: {error!r}"
        if isinstance(error, ModuleNotFoundError) and error.name == "accel.backends":
            message += (
                ". accel was imported from its source folder: run from another directory,"
                " or install it with `pip install -e .`"
            )
        raise PlatformError(message) from error
    if not isinstance(platform, Platform) or getattr(platform, "name", None) != name:
        raise PlatformError(f"{_spelling(target)} is not a Platform whose name is {name!r}")
    for attribute in ("device_type", "dist_backend"):
        if not isinstance(getattr(platform, attribute, None), str):
            raise PlatformError(f"{_spelling(target)} does not set {attribute}")
    return platform


def _spelling(target: str | type[Platform]) -> str:
    return target if isinstance(target, str) else f"{target.__module__}:{target.__qualname__}"


def _unusable(name: str, reason: str) -> str:
    return f"platform {name!r} is unusable: {with_cure(reason)}" if name in _table() else reason
