from collections.abc import Sequence
from typing import Protocol, TypeAlias

import torch

from .kernels.native import TorchTable

class Kernel: ...
class NormKernel: ...

#: What a fast_path needs for one op and dtype: the signature's first word, a kernel, the item size.
Plan: TypeAlias = tuple[int, Kernel, int]
#: The signature, a kernel if it reduces, two addresses (source, out), and the smaller one's size.
Job: TypeAlias = tuple[Sequence[int], Kernel | None, int, int, int]
#: A kernel; the addresses of the sum, the residual or 0, the weight and the output; the rows and
#: their width; epsilon; the scale; and whether to round before the weight.
NormJob: TypeAlias = tuple[NormKernel, Sequence[int], tuple[int, int], float, float, bool]
#: The sum's plan, the norm's kernel and the rows' width.
PlanWithNorm: TypeAlias = tuple[Plan, NormKernel, int]

def instruction_sets() -> list[str]:
    """What this processor can run, fastest first."""

def kernel(instruction_set: str, dtype: str, op: str, /) -> Kernel: ...
def reduce(kernel: Kernel, sources: list[int], out: int, nbytes: int, /) -> None:
    """Reduces the arrays at these addresses in the canonical order, without the GIL."""

def norm_kernel(instruction_set: str, dtype: str, out_dtype: str, /) -> NormKernel: ...
def add_rms_norm(job: NormJob, /) -> None:
    """Adds the residual to the sum in place, and norms that, without the GIL."""

def wait_for_change(address: int, old: int, seconds: float, /) -> bool:
    """Spins, without the GIL, until the 64-bit word at `address` is not `old` or time is up."""

def memfd_create(name: str, /) -> int:
    """As `os.memfd_create`, which a Python built against an old C library, as conda's, lacks."""

def segment_bytes(size: int, chunks: tuple[int, int], /) -> int:
    """`chunks` is about how many bytes a usual step moves, and a long one."""

class Watcher(Protocol):
    def tick(self, channel: Channel, seconds_waited: float, /) -> None:
        """Called every 20 ms of a wait. It ends the call by `fail`, or by raising."""
    def raise_mismatch(self, channel: Channel, /) -> None: ...
    def raise_fault(self, channel: Channel, /) -> None: ...

class Channel:
    """One rank's end of a shared segment.

    The segment must stay mapped while `watcher` lives. The channel drops that when it is closed
    and no call is running. If `tick` raises, the team is condemned with the fault `interrupted`.
    """

    def __init__(
        self,
        address: int,
        rank: int,
        size: int,
        chunks: tuple[int, int],
        crowded: bool,
        instruction_set: str,
        table: TorchTable,
        watcher: Watcher,
        interrupted: int,
        /,
    ) -> None: ...
    def fast_path(
        self, data: object, op: object, deterministic: object, in_place: bool, /
    ) -> torch.Tensor | None: ...
    def fast_path_into(
        self, collective: int, root: int, plan: Plan, source: torch.Tensor, out: torch.Tensor, /
    ) -> bool: ...
    def all_reduce(self, job: Job, wants_long_steps: bool, /) -> None: ...
    def reduce_scatter(self, job: Job, /) -> None: ...
    def all_gather(self, job: Job, /) -> None: ...
    def broadcast(self, job: Job, root: int, /) -> None: ...
    def sum_and_norm(self, job: Job, then: NormJob, /) -> None:
        """`job.out` is the norm's sum. A row must fit a slot."""
    def fast_path_norm(
        self,
        plan: PlanWithNorm,
        source: torch.Tensor,
        residual: torch.Tensor | None,
        weight: torch.Tensor,
        out: torch.Tensor,
        total: torch.Tensor,
        eps: float,
        scale: float,
        rounds_first: bool,
        is_fused: bool,
        /,
    ) -> bool:
        """Whether it ran. The caller has checked shapes and dtypes."""
    def barrier(self) -> None:
        """Ends a step of the caller's own, and compares nothing."""
    def slot(self, rank: int, step: int, /) -> tuple[int, int]:
        """The address and size of the memory that `rank` fills before that step's barrier."""
    def signature(self, rank: int, /) -> tuple[int, int]:
        """What `rank` called, just after a mismatch."""
    def absent(self) -> list[int]:
        """The ranks that have not reached this rank's latest barrier."""
    def fail(self, fault: int, culprits: list[int], /) -> None:
        """Fails the group on every rank. The first report stands."""
    def failure(self) -> tuple[int, list[int]]: ...
    def steps(self) -> int:
        """How many barriers this rank has entered."""
    def close(self) -> None: ...
