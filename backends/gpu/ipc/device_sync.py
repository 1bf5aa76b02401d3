"""How the programs of different GPUs wait for each other, and give up. All of it runs on the GPU.

Program p of a rank talks only to program p of the others. Its first lanes each look after one rank.
"""

import triton
import triton.language as tl

from .status_words import Word

_CLOCK, _TIMEOUT, _GONE, _LOST, _LATE = (tl.constexpr(int(word)) for word in Word)

#: A look at the watch crosses the bus, so it comes only after this many polls.
POLLS_PER_LOOK = tl.constexpr(1024)
# Even if the host's clock stops, a wait ends: so many looks cannot take less than a millisecond.
_MOST_LOOKS_PER_MILLISECOND = tl.constexpr(16)


@triton.jit
def load_fresh(pointers, mask, TARGET: tl.constexpr):
    """From memory, each time. Triton 3.6 ignores `volatile` on AMD's GPUs."""
    if TARGET == "hip":
        values = tl.load(pointers, mask, cache_modifier=".cv")
    else:
        values = tl.load(pointers, mask, volatile=True)
    return values


@triton.jit
def store_release(addresses, value, mask, TARGET: tl.constexpr):
    """Whoever sees `value` sees all that this program has stored before."""
    if TARGET == "hip":
        # The barrier alone does not wait for a wave's stores.
        tl.inline_asm_elementwise("s_waitcnt vmcnt(0)", "=v", [], tl.int32, False, 1)
    tl.debug_barrier()
    if TARGET == "cuda":
        # Triton has no atomic store, and GPUs on PCIe have no atomic exchange between them.
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.s32 p, $3, 0; @p st.release.sys.global.b32 [$1], $2; }",
            "=r,l,r,r",
            [addresses, value, mask.to(tl.int32)],
            tl.int32,
            False,
            1,
        )
    else:
        pointers = addresses.to(tl.pointer_type(tl.int32))
        tl.atomic_xchg(pointers, value, mask=mask, sem="release", scope="sys")


@triton.jit
def _lag(flags, step, is_peer, TARGET: tl.constexpr):
    """How many steps each rank is behind. Counters may wrap."""
    if TARGET == "cuda":
        seen = tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p ld.acquire.sys.global.b32 $0, [$1]; }",
            "=r,l,r",
            [flags, is_peer.to(tl.int32)],
            tl.int32,
            False,
            1,
        )
    else:
        pointers = flags.to(tl.pointer_type(tl.int32))
        seen = tl.atomic_or(pointers, 0, mask=is_peer, sem="acquire", scope="sys")
    return tl.where(is_peer, step - seen, 0)


@triton.jit
def wait(flags, step, lanes, is_peer, status, TARGET: tl.constexpr):
    """Whether every peer's flag has reached `step`. If not, the watch says who is at fault."""
    lag = _lag(flags, step, is_peer, TARGET)
    worst = tl.max(lag)
    looks, since, gone, expired, failed = 0, 0, 0, False, False
    while (worst > 0) & (not failed):
        polls = 0
        while (worst > 0) & (polls < POLLS_PER_LOOK):
            lag = _lag(flags, step, is_peer, TARGET)
            worst = tl.max(lag)
            polls += 1
        if worst > 0:
            # A rank that is a step ahead of the last is only waiting for it too.
            behind = tl.sum(tl.where(lag > 0, 1 << lanes % 32, 0))
            last = tl.sum(tl.where(lag == worst, 1 << lanes % 32, 0))
            failed = give_up(status, behind & gone, last, expired, TARGET)
            looks, since, gone, expired = look(status, lanes, looks, since, TARGET)
    tl.debug_barrier()
    return not failed


@triton.jit
def look(status, lanes, looks, since, TARGET: tl.constexpr):
    """Reads the watch. Act on it only after polling again: a rank may arrive and then leave."""
    # Each word by one lane, so that all of the program's threads decide alike.
    words = load_fresh(_words(status) + lanes, lanes <= _LATE, TARGET)
    now, timeout = _pick(words, lanes == _CLOCK), _pick(words, lanes == _TIMEOUT)
    since = tl.where(looks == 0, now, since)
    expired = (now - since > timeout) | (looks > timeout * _MOST_LOOKS_PER_MILLISECOND)
    expired |= _pick(words, (lanes == _LOST) | (lanes == _LATE)) != 0
    return looks + 1, since, _pick(words, lanes == _GONE), expired


@triton.jit
def give_up(status, lost, late, expired, TARGET: tl.constexpr):
    """Whether to. `lost` and `late` are sets of ranks, as bits."""
    if lost != 0:
        tl.store(_words(status) + _LOST, lost)
    elif expired:
        # The first verdict stands. Ranks that have given up make others wait too.
        is_first = load_fresh(_words(status) + _LATE, None, TARGET) == 0
        tl.store(_words(status) + _LATE, late, is_first)
    return (lost != 0) | expired


@triton.jit
def failure(status, lanes, TARGET: tl.constexpr):
    """The ranks that are lost and those that are late, once a wait has given up."""
    words = load_fresh(_words(status) + lanes, lanes <= _LATE, TARGET)
    return _pick(words, lanes == _LOST), _pick(words, lanes == _LATE)


@triton.jit
def _words(address):
    return address.to(tl.int64).to(tl.pointer_type(tl.int32))


@triton.jit
def _pick(words, chosen):
    return tl.sum(tl.where(chosen, words, 0))
