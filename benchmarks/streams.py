"""Quick-reduce's ranks as streams of one process on one GPU.

Processes would take turns on it, milliseconds apart. Streams run side by side, if all their
programs fit on the chip at once and every kernel is loaded before any waits.
"""

import os
from collections.abc import Callable, Sequence

import torch

from accel import ReduceOp
from accel.backends.gpu.ipc.device import starts_early
from accel.backends.gpu.ipc.hardware import Hardware
from accel.backends.gpu.ipc.status_words import StatusWords
from accel.backends.gpu.quick import channel

# Streams that share a hardware queue would wait for each other. Read when CUDA starts.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


class StreamRanks:
    def __init__(self, size: int, timeout_seconds: float = 0.5) -> None:
        """Nobody keeps this watch's clock, so a wait ends by its count of polls."""
        gpu, target = torch.cuda.get_device_properties(), "hip" if torch.version.hip else "cuda"
        hardware = Hardware(target, gpu.multi_processor_count / size, starts_early(gpu))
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
        """Each rank's SUM, ready to be captured."""
        launches = []
        for rank, source, out in zip(self.channels, sources, outs, strict=True):
            (launch,) = rank.launches(source, out, ReduceOp.SUM, codec)
            launch.load()
            launches.append(launch.run)
        return launches

    def capture(
        self, work: Sequence[Callable[[], object]], times: int
    ) -> list[torch.cuda.CUDAGraph]:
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
        """Microseconds until the last has ended."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(2_000_000)  # so that all are queued before any begins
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
            raise RuntimeError(f"a kernel gave up: {failure}")
        return start.elapsed_time(end) * 1000
