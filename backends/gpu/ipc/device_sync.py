"""Triton functions with which a kernel waits for its peers on other GPUs, with a timeout.

Program p of one rank synchronises only with program p of the other ranks. A flag is a 32-bit step
counter in the receiver's buffer. The sender sets it with `store_release`, and the receiver spins on
it in `wait`. Both act at system scope. Lane r of a program handles the flag of rank r.

Every wait is bounded, so a dead or late peer cannot hang the GPU. After every POLLS_PER_CHECK
polls, a waiting program checks the status words in host memory (see status_words.py), which hold a
clock, the timeout and the dead ranks. The program gives up if a rank that it needs has died, if the
timeout has expired, or if another wait on this rank has given up.

In all of these functions, `status` is the address of the status words, `lanes` holds the thread
indices, and TARGET is Triton's backend: "cuda" or "hip".
"""

import triton
import triton.language as tl

from .status_words import Word

_CLOCK, _TIMEOUT, _GONE, _LOST, _LATE, _AWAITED, _SINCE, _CHECKED = (
    tl.constexpr(int(word)) for word in Word
)

#: How many polls come between two reads of the status words. Such a read is slow, because it
#: crosses the bus to host memory.
POLLS_PER_CHECK = tl.constexpr(1024)
# Bounds a wait even if the host stops updating the clock. This many checks take at least a
# millisecond, so counting them cannot end a wait before its timeout.
_MAX_CHECKS_PER_MILLISECOND = tl.constexpr(16)


@triton.jit
def load_fresh(pointers, mask, TARGET: tl.constexpr):
    """Does a volatile load, which never returns a stale cached value, for use in polling.

    Triton 3.6 ignores `volatile` on AMD GPUs, so they use a cache modifier instead.
    """
    if TARGET == "hip":
        values = tl.load(pointers, mask, cache_modifier=".cv")
    else:
        values = tl.load(pointers, mask, volatile=True)
    return values


@triton.jit
def store_release(addresses, value, mask, TARGET: tl.constexpr):
    """Stores `value` at `addresses` with release ordering at system scope.

    A peer that acquires `value` also sees every earlier store by any thread of this program.
    """
    if TARGET == "hip":
        # On AMD GPUs the barrier alone does not wait for a warp's outstanding stores.
        tl.inline_asm_elementwise("s_waitcnt vmcnt(0)", "=v", [], tl.int32, False, 1)
    tl.debug_barrier()
    if TARGET == "cuda":
        # Inline PTX, because Triton has no atomic store, and its atomic exchange does not work
        # between GPUs connected by PCIe.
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
    """Polls the flags once, with acquire ordering, and returns how far each peer is behind `step`.

    The subtraction stays correct when the 32-bit counters wrap around.
    """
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
    """Spins until every peer's flag has reached `step`, and returns True.

    The flags are read with acquire ordering, and the final barrier extends that to all threads of
    the program. Returns False if the wait gives up. The status words then name the ranks at fault.
    """
    lag = _lag(flags, step, is_peer, TARGET)
    worst = tl.max(lag)
    checks, since, gone, expired, failed = 0, 0, 0, False, False
    while (worst > 0) & (not failed):
        polls = 0
        while (worst > 0) & (polls < POLLS_PER_CHECK):
            lag = _lag(flags, step, is_peer, TARGET)
            worst = tl.max(lag)
            polls += 1
        if worst > 0:
            # On a timeout, blame only the ranks that are furthest behind. A rank that is a step
            # ahead of them is itself waiting for them.
            behind = tl.sum(tl.where(lag > 0, 1 << lanes % 32, 0))
            last = tl.sum(tl.where(lag == worst, 1 << lanes % 32, 0))
            failed = give_up(status, behind & gone, last, expired, TARGET)
            checks, since, gone, expired = check_status(status, lanes, checks, since, TARGET)
    tl.debug_barrier()
    return not failed


@triton.jit
def check_status(status, lanes, checks, since, TARGET: tl.constexpr):
    """Reads the status words during a wait, and returns (checks, since, gone, expired).

    The caller passes `checks` and `since` back in, starting from zero. `checks` counts these reads,
    and `since` is the clock at the first one. `gone` is a bit mask of the dead ranks. `expired` is
    true if the timeout has passed or another wait on this rank has given up.

    Poll again before acting on the result: a peer may have sent its data and then exited normally
    since the last poll.
    """
    # Only one lane reads each word, so that all threads of the program see the same value and take
    # the same branch.
    words = load_fresh(_words(status) + lanes, lanes <= _LATE, TARGET)
    now, timeout = _pick(words, lanes == _CLOCK), _pick(words, lanes == _TIMEOUT)
    since = tl.where(checks == 0, now, since)
    _show(status, _SINCE, since)
    _show(status, _CHECKED, now)
    expired = (now - since > timeout) | (checks > timeout * _MAX_CHECKS_PER_MILLISECOND)
    expired |= _pick(words, (lanes == _LOST) | (lanes == _LATE)) != 0
    return checks + 1, since, _pick(words, lanes == _GONE), expired


@triton.jit
def give_up(status, lost, late, expired, TARGET: tl.constexpr):
    """Returns whether a wait must give up, and if so records the reason in the status words.

    `lost` is a bit mask of the dead ranks that the wait needs, and any such rank ends the wait.
    Otherwise the wait ends if `expired` is true, and blames the ranks in the bit mask `late`.
    """
    _show(status, _AWAITED, late)
    if lost != 0:
        tl.store(_words(status) + _LOST, lost)
    elif expired:
        # Keep the first timeout that was recorded. Later ones may blame the wrong rank, because a
        # rank that has given up makes others time out too.
        is_first = load_fresh(_words(status) + _LATE, None, TARGET) == 0
        tl.store(_words(status) + _LATE, late, is_first)
    return (lost != 0) | expired


@triton.jit
def failure(status, lanes, TARGET: tl.constexpr):
    """Returns the bit masks (lost ranks, late ranks) that `give_up` recorded."""
    words = load_fresh(_words(status) + lanes, lanes <= _LATE, TARGET)
    return _pick(words, lanes == _LOST), _pick(words, lanes == _LATE)


@triton.jit
def _show(status, word, value):
    """Writes a word for the diagnosis of stalls, which reads it while the kernel runs."""
    # A rank that has not launched its kernel holds up every program, so only the first writes.
    tl.store(_words(status) + word, value, tl.program_id(0) == 0, cache_modifier=".wt")


@triton.jit
def _words(address):
    return address.to(tl.int64).to(tl.pointer_type(tl.int32))


@triton.jit
def _pick(words, chosen):
    """Returns the sum of the values in the threads where `chosen` is true, on every thread."""
    return tl.sum(tl.where(chosen, words, 0))
