"""all_reduce over a vendor's library, with the meaning that it has on the CPU."""

from collections.abc import Callable

from torch.distributed import ProcessGroup

from ..platform import Platform
from ..reducer import Reducer
from .checked import Checked
from .library import LibraryReducer
from .terms import Terms, agree
from .through_host import HostReducer


def reducers(
    platform: Platform, group: ProcessGroup, *vendors_own: Callable[[Terms], Reducer]
) -> list[Reducer]:
    """The library wherever it is right, then the vendor's own reducers, and last the CPU's."""
    terms = agree(platform, group)
    host = HostReducer(terms)
    chain = [LibraryReducer(terms), *(make(terms) for make in vendors_own), host]
    return [Checked(reducer, host) for reducer in chain] if terms.checks_calls else chain
