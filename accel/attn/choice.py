"""Lists each platform's attention backends, and chooses the one that runs a call.

Importing this module does not import torch.
"""

import collections
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from ..base import settings
from ..errors import PlatformError
from ..platforms import registry
from ..platforms.attention import AttentionBackend, AttentionCall
from ..platforms.platform import Platform
from . import invariant

_registered: collections.defaultdict[str, list[AttentionBackend]] = collections.defaultdict(list)
#: How many backends have been registered. A choice that was kept is void once this has changed.
registrations = 0


@dataclass(frozen=True)
class Selection:
    """The result of `select_attention_backend`. Print it for a readable summary."""

    #: The name of the backend that would run the call.
    backend: str
    #: Why each earlier backend in the platform's list was skipped, by name.
    declined: dict[str, str]

    def __str__(self) -> str:
        reasons = [f"  {name} declined: {reason}" for name, reason in self.declined.items()]
        return "\n".join([f"attention runs on {self.backend}", *reasons])


def register_attention_backend(platform: str, backend: AttentionBackend) -> None:
    """Adds an attention backend, in this process, to the platform whose name is `platform`.

    accel tries the new backend before all that the platform already has. Raises PlatformError if
    the platform has a backend of the same name.
    """
    global registrations
    if not isinstance(backend, AttentionBackend):
        raise TypeError(f"expected an instance of accel.AttentionBackend, not {backend!r}")
    name = getattr(backend, "name", None)
    if not isinstance(name, str) or not name or name != name.strip().lower() or name == "auto":
        raise ValueError(f"a backend needs a lower-case name other than 'auto', not {name!r}")
    found = registry.get_platform(platform)
    if any(other.name == name and not _gives_way(other) for other in backends_of(found)):
        raise PlatformError(f"platform {found.name!r} already has an attention backend {name!r}")
    _registered[found.name].insert(0, backend)
    backends_of.cache_clear()
    registrations += 1


@functools.cache
def backends_of(platform: Platform) -> Sequence[AttentionBackend]:
    listed = *_registered[platform.name], *platform.attention_backends()
    taken = {backend.name for backend in listed if not _gives_way(backend)}
    return [backend for backend in listed if not (_gives_way(backend) and backend.name in taken)]


def _gives_way(backend: AttentionBackend) -> bool:
    """Returns whether this is accel's binding to a library, whose name a plugin may have too."""
    return getattr(backend, "_gives_way", False)


def choose(
    platform: Platform, call: AttentionCall, wanted: str | None
) -> tuple[AttentionBackend, dict[str, str]]:
    """Returns the backend to run `call`, and the reason for skipping each earlier backend.

    `wanted` is the user's `backend=` argument. Unless that or ACCEL_ATTENTION_BACKEND forces a
    backend, the choice is the first that can run the call and does not report being slower. If all
    that can run it report being slower, the first of those is used.
    """
    name = settings.attention_backend() if wanted is None else wanted.lower()
    if name != "auto":
        asked = f"{settings.ATTENTION_BACKEND}={name}" if wanted is None else f"backend={wanted!r}"
        return _forced(platform, call, name, asked), {}
    declined: dict[str, str] = {}
    slower = None
    for backend in backends_of(platform):
        if (reason := _why_not(backend, call)) is None:
            if (reason := backend.is_slower(call)) is None:
                return backend, declined
            slower = slower or (backend, dict(declined))
        declined[backend.name] = reason
    if slower is not None:
        return slower
    reasons = [f"{name}: {reason}" for name, reason in declined.items()]
    raise PlatformError("; ".join(["no attention backend can run this call", *reasons]))


def is_settled(platform: Platform, call: AttentionCall, chosen: AttentionBackend) -> bool:
    """Returns whether `choose` would give `chosen` again, for any call that is like `call`."""
    if not chosen._is_steady:
        return False
    backends = [*backends_of(platform)]
    # If `chosen` is slower, the later backends were asked too.
    is_last_asked = chosen.is_slower(call) is None
    asked = backends[: backends.index(chosen)] if is_last_asked else backends
    return all(each._is_steady for each in asked)


def _forced(platform: Platform, call: AttentionCall, name: str, asked: str) -> AttentionBackend:
    """Returns the backend `name`, or raises if it is unknown or cannot run `call`.

    `asked` is the argument or variable that forced the backend, for the error message.
    """
    by_name = {backend.name: backend for backend in backends_of(platform)}
    if name == invariant.NAME and name not in by_name:
        return invariant.InvariantAttention(lambda part: choose(platform, part, "auto")[0])
    if name not in by_name:
        raise PlatformError(
            f"{asked}: platform {platform.name!r} has no such attention backend:"
            f" use one of auto, {', '.join(by_name)}, {invariant.NAME}"
        )
    if (reason := _why_not(by_name[name], call)) is not None:
        raise PlatformError(f"{asked} cannot run this call: {reason}")
    return by_name[name]


def _why_not(backend: AttentionBackend, call: AttentionCall) -> str | None:
    if call.attn_mask is not None and "mask" not in backend.features:
        return "it takes no mask"
    has_float8 = call.k_scale is not None or call.v_scale is not None
    if has_float8 and "float8_cache" not in backend.features:
        return "it takes no float8 keys or values"
    if call.is_transformed and "torch.func" not in backend.features:
        return "it does not run under torch.func"
    return backend.unusable_reason() or backend.declines(call)
