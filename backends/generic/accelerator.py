"""Collectives over a vendor's library, with the meaning that they have on the CPU."""

from collections.abc import Callable, Sequence

from torch.distributed import ProcessGroup

from accel.comm.reducer import Reducer
from accel.platforms.platform import Platform

from .checked import Checked
from .library import LibraryReducer
from .library_lossy import LossyReducer
from .terms import Terms, agree
from .through_host import HostReducer

Maker = Callable[[Terms], Reducer]


def reducers(
    platform: Platform,
    group: ProcessGroup,
    before: Sequence[Maker] = (),
    after: Sequence[Maker] = (),
) -> list[Reducer]:
    """The library wherever it is right, a vendor's own reducers around it, and last the CPU's."""
    terms = agree(platform, group)
    host = HostReducer(terms)
    chain = [*(make(terms) for make in (*before, LossyReducer, LibraryReducer, *after)), host]
    return [Checked(reducer, host) for reducer in chain] if terms.checks_calls else chain
