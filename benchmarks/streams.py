"""Simulates the ranks of quick-reduce, accel's GPU all-reduce kernel, as streams on one GPU.

Separate processes would time-slice the GPU, in slices of milliseconds. Streams of one process run
concurrently, on two conditions: all ranks' thread blocks must fit on the GPU at once, and every
kernel must be loaded before any kernel starts to wait for its peers.
"""

import os
from collections.abc import Callable, Sequence

import torch

from accel import ReduceOp
from accel.backends.gpu.common.chips import supports_pdl
from accel.backends.gpu.ipc.hardware import Hardware
from accel.backends.gpu.ipc.status_words import StatusWords
from accel.backends.gpu.quick import channel

# Streams that share a hardware queue would block each other. CUDA reads this when it initialises.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


class StreamRanks:
    def __init__(self, size: int, timeout_seconds: float = 0.5) -> None:
        """Creates `size` ranks, each with its own buffer and stream.

        The kernels normally time out by a clock that a host thread updates. No thread does so here,
        so `timeout_seconds` is approximate: a wait ends after a proportional number of polls.
        """
        gpu, target = torch.cuda.get_device_properties(), "hip" if torch.version.hip else "cuda"
        hardware = Hardware(target, gpu.multi_processor_count / size, supports_pdl(gpu))
        nbytes = channel.buffer_bytes(size, hardware)
        self._buffers = [torch.zeros(nbytes, dtype=torch.uint8, device="cuda") for _ in range(size)]
        addresses = [buffer.data_ptr() for buffer in self._buffers]
        self.status = StatusWords(pinned=True)
        self.status.update(timeout_seconds, [])
        self.channels = [channel.Channel(r, addresses, self.status, hardware) for r in range(size)]
        self.streams = [torch.cuda.Stream() for _ in range(size)]

    def calls(
        self, sources: Sequence[torch.Tensor], outs: Sequence[torch.Tensor], codec: str
    ) -> list[Callable[[], None]]:
        """Returns, for each rank, a function that launches its SUM kernel, already loaded."""
        launches = []
        for rank, source, out in zip(self.channels, sources, outs, strict=True):
            (launch,) = rank.launches(source, out, ReduceOp.SUM, codec)
            launch.load()
            launches.append(launch.run)
        return launches

    def capture(
        self, work: Sequence[Callable[[], object]], times: int
    ) -> list[torch.cuda.CUDAGraph]:
        """Returns a CUDA graph for each rank, which calls `work[rank]` `times` times."""
        torch.cuda.synchronize()
        graphs = [torch.cuda.CUDAGraph() for _ in work]
        for graph, call, stream in zip(graphs, work, self.streams, strict=False):
            with torch.cuda.stream(stream):
                graph.capture_begin()
                for _ in range(times):
                    call()
                graph.capture_end()
        return graphs

    def replay(self, graphs: Sequence[torch.cuda.CUDAGraph]) -> float:
        """Replays the graphs concurrently, and returns the microseconds until the last one ends."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(2_000_000)  # holds the GPU until every graph is queued
        start.record()
        for graph, stream in zip(graphs, self.streams, strict=False):
            stream.wait_event(start)
            with torch.cuda.stream(stream):
                graph.replay()
        for stream in self.streams:
            torch.cuda.current_stream().wait_stream(stream)
        end.record()
        end.synchronize()
        if failure := self.status.failure():
            raise RuntimeError(f"a kernel stopped waiting for its peers: {failure}")
        return start.elapsed_time(end) * 1000
