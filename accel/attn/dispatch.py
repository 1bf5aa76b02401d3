"""Runs one attention call: checks the arguments, picks a backend and quantises the result.

The checks and the choice take far longer than a small kernel. So they are made once for each kind
of call, if every backend that was asked allows that.
"""

import functools
from collections.abc import Callable, Hashable
from typing import TypeAlias

import torch
from torch import Tensor

from ..base import settings, torch_internals
from ..base.torch_internals import never_traced
from ..platforms import fp8, registry
from ..platforms.attention import AttentionBackend, AttentionCall
from ..platforms.platform import Platform
from ..tensors import flat, float8, nvfp4, traits
from ..tensors.float8 import as_tensor
from ..tensors.heads import by_token, to_nvfp4
from . import checks, choice, masks

#: The result's tensors, and whether the backend's kernel quantised them.
Outcome: TypeAlias = tuple[list[Tensor], bool]
_Runner: TypeAlias = Callable[[AttentionCall, checks.Arguments], Outcome]

_prepared: traits.Decisions[Callable[[checks.Arguments], Outcome]] = traits.Decisions()


@never_traced
def perform(given: checks.Arguments) -> Outcome:
    """Runs attention eagerly. The result is one tensor, or for NVFP4 the two of `nvfp4.encode`."""
    key = _key(given)
    if repeat := _prepared.get(key):
        return repeat(given)
    call = checks.call_for(given)
    platform = registry.platform_of_tensors(call.q.device.type)
    backend = choice.choose(platform, call, given.backend)[0]
    run = _runner(platform, backend, call, given)
    if key and choice.is_settled(platform, call, backend):
        _prepared.keep(key, _repeater(run, call, given))
    return run(call, given)


def _key(given: checks.Arguments) -> Hashable:
    """Returns all that the checks and the choice depend on, or None if that is not known."""
    key = traits.of(given)
    if key is None or not isinstance(given.q, Tensor) or torch_internals.is_transforming():
        return None
    device_type, has_autocast = _kind_of(given.q.device)
    casts = has_autocast and torch.is_autocast_enabled(device_type)
    return (
        key,
        casts and torch.get_autocast_dtype(device_type),
        registry.platform_of_tensors(device_type),
        choice.registrations,
        given.backend or settings.attention_backend(),
        torch_internals.attention_switches(),
    )


@functools.cache
def _kind_of(device: torch.device) -> tuple[str, bool]:
    return device.type, torch.amp.is_autocast_available(device.type)


def _repeater(
    run: _Runner, call: AttentionCall, first: checks.Arguments
) -> Callable[[checks.Arguments], Outcome]:
    """Returns a function that runs calls like `call` without checks. It keeps no tensor."""
    scale, out_dtype, is_tracked = call.scale, call.out_dtype, call.needs_gradient
    quantizes, casts = call.output_scale is not None, checks.is_cast(first)

    def repeat(given: checks.Arguments) -> Outcome:
        given = checks.autocast(given) if casts else given
        q, k, v, is_causal, _, output_scale, _, _, mask, k_scale, v_scale = given
        if mask is not None:
            mask, is_causal = masks.resolve(q, k, mask, is_causal)
        if k_scale is not None or v_scale is not None:
            k_scale, v_scale = as_tensor(q, k_scale), as_tensor(q, v_scale)
        divisor = as_tensor(q, output_scale) if quantizes else None
        options = is_causal, scale, divisor, out_dtype, is_tracked, mask, k_scale, v_scale
        return run(AttentionCall(q, k, v, *options), given)

    return repeat


def _runner(
    platform: Platform, chosen: AttentionBackend, call: AttentionCall, given: checks.Arguments
) -> _Runner:
    # A third party's backend may have a `_prepare` of its own.
    if not chosen._is_steady or call.is_transformed:
        return functools.partial(_run, platform, chosen)
    if given.out_dtype is nvfp4.DTYPE:
        if encode := chosen._prepare(_with_nvfp4(call, given)):
            return lambda call, given: (encode(_with_nvfp4(call, given)), True)
    elif launch := chosen._prepare(call):
        quantizes = call.output_scale is not None
        return lambda call, _: (launch(call), quantizes)
    return functools.partial(_run, platform, chosen)


def _with_nvfp4(call: AttentionCall, given: checks.Arguments) -> AttentionCall:
    scale = flat.dense(as_tensor(call.q, given.output_scale))
    return call._replace(output_scale=scale, out_dtype=nvfp4.DTYPE)


def _run(
    platform: Platform, backend: AttentionBackend, call: AttentionCall, given: checks.Arguments
) -> Outcome:
    result = checks.checked_result(backend.run(call), call, backend.name)
    if given.out_dtype is nvfp4.DTYPE:
        return to_nvfp4(result, as_tensor(result, given.output_scale), fp8.encode_nvfp4), False
    if call.output_scale is None or result.dtype is call.out_dtype:
        return [by_token(result)], call.output_scale is not None
    is_plain = not (call.needs_gradient or call.is_transformed)
    quantize = platform.quantize_heads if is_plain else float8.quantize
    return [by_token(quantize(result, call.output_scale, call.out_dtype))], False
