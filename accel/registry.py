"""The table of platforms, and the choice among them."""

import importlib
from collections.abc import Callable, Iterator

from . import settings
from .errors import PlatformError
from .platform import Platform

# In order of preference. Import strings keep a vendor's code unloaded until it is asked for.
_BUILT_IN = {"cpu": "accel.backends.cpu:CpuPlatform"}

_registered: dict[str, str | type[Platform]] = {}
_loaded: dict[str, Platform] = {}


def register_platform(name: str, platform: str | type[Platform]) -> None:
    """Adds a platform, preferred over the built-in ones wherever it is usable.

    `platform` is a `Platform` subclass or a "module:Class" string, imported when first needed.
    """
    name = name.lower()
    is_class = isinstance(platform, type) and issubclass(platform, Platform)
    if not is_class and not (isinstance(platform, str) and ":" in platform):
        raise TypeError(f"expected a Platform subclass or a 'module:Class' string: {platform!r}")
    if _table().get(name, platform) != platform:
        raise PlatformError(f"a platform named {name!r} is already registered")
    if name not in _BUILT_IN:
        _registered[name] = platform


def get_platform(name: str) -> Platform:
    """The platform with that name, usable or not."""
    name = name.lower()
    table = _table()
    if name not in table:
        raise PlatformError(f"unknown platform {name!r}: use one of {', '.join(table)}")
    if name not in _loaded:
        _loaded[name] = _load(name, table[name])
    return _loaded[name]


def current_platform() -> Platform:
    """The platform that ACCEL_PLATFORM names, or else the first usable one."""
    forced = settings.forced_platform()
    if forced is None:
        return find_platform(lambda platform: True, "this machine")
    found = _probe(forced)
    if isinstance(found, str):
        raise PlatformError(f"ACCEL_PLATFORM={forced}: {found}")
    return found


def find_platform(serves: Callable[[Platform], bool], wanted: str) -> Platform:
    """The first usable platform that `serves`. `wanted` says what for, in the error."""
    reasons = []
    for name in _in_order_of_preference():
        found = _probe(name)
        if isinstance(found, str):
            reasons.append(found)
        elif serves(found):
            return found
    raise PlatformError("; ".join([f"accel has no usable platform for {wanted}", *reasons]))


def _table() -> dict[str, str | type[Platform]]:
    return {**_registered, **_BUILT_IN}


def _in_order_of_preference() -> Iterator[str]:
    forced = settings.forced_platform()
    if forced is not None:
        yield current_platform().name
    yield from (name for name in _table() if name != forced)


def _probe(name: str) -> Platform | str:
    """The platform, or why it cannot be used."""
    try:
        platform = get_platform(name)
        reason = platform.unusable_reason()
    except PlatformError as error:
        return str(error)
    except Exception as error:
        reason = repr(error)
    return platform if reason is None else f"platform {name!r} is unusable: {reason}"


def _load(name: str, target: str | type[Platform]) -> Platform:
    try:
        if isinstance(target, str):
            module, _, attribute = target.partition(":")
            platform = getattr(importlib.import_module(module), attribute)()
        else:
            platform = target()
    except Exception as error:
        message = f"platform {name!r} failed to load: {error!r}"
        if isinstance(error, ModuleNotFoundError) and error.name == "accel.backends":
            message += (
                ". accel was imported from its source folder: run from another directory,"
                " or install it with `pip install -e .`"
            )
        raise PlatformError(message) from error
    if not isinstance(platform, Platform) or getattr(platform, "name", None) != name:
        raise PlatformError(f"{target!r} is not a Platform whose name is {name!r}")
    return platform
