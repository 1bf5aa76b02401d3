"""Checks that Triton is usable, and launches its kernels.

Importing this module imports neither Triton nor torch.
"""

import functools
import importlib
from collections.abc import Callable
from itertools import takewhile
from types import NoneType
from typing import Any, NamedTuple

from packaging.version import Version

_OLDEST = "3.6"
#: On AMD GPUs, a kernel that was compiled for a tensor below this size cannot reach past it.
SMALL_TENSOR_BYTES = (1 << 31) - 1


@functools.cache
def missing_reason() -> str | None:
    """Returns why Triton cannot be used (it is missing or too old), or None if it can."""
    try:
        version = importlib.import_module("triton").__version__
    except ImportError as error:
        return f"Triton cannot be imported: {error}"
    if Version(version) < Version(_OLDEST):
        return f"accel's kernels need Triton {_OLDEST} or newer, not {version}"
    return None


class Launch(NamedTuple):
    """A Triton kernel with its grid and arguments, ready to be compiled or launched."""

    kernel: Any
    #: The size of the one-dimensional grid.
    programs: int
    arguments: tuple[Any, ...]
    #: The kernel's constexpr arguments (upper case) and Triton's compiler options (lower case).
    settings: dict[str, Any]

    def run(self) -> None:
        self.kernel[(self.programs,)](*self.arguments, **self.settings)

    def load(self) -> Any:
        """Compiles the kernel and loads it onto the current GPU without launching it.

        Loading blocks until all running kernels have finished, so do it before launching a kernel
        that waits for peers. Returns Triton's compiled kernel, or None under its interpreter.
        """
        grid = (self.programs, 1, 1)
        compiled = self.kernel.warmup(*self.arguments, grid=grid, **self.settings)
        if compiled is not None:
            compiled[grid]  # indexing loads the binary
        return compiled

    def prepare(self) -> Callable[..., None]:
        """Returns a function that repeats the launch in a fraction of the time that `run` takes.

        That takes replacements for the leading arguments that are tensors, tensor descriptors or
        None. They must match these in device, dtype and address modulo 16, which it does not check.
        If one of these is below SMALL_TENSOR_BYTES, its replacements must be too. It keeps none.
        """
        import torch
        from triton.tools.tensor_descriptor import TensorDescriptor

        from accel.base.torch_internals import current_gpu, current_stream_handle

        kernel, programs, arguments, settings = self
        kinds = torch.Tensor, TensorDescriptor, NoneType
        leading = [*takewhile(lambda a: isinstance(a, kinds), arguments)]
        rest, first = arguments[len(leading) :], next(a for a in leading if a is not None)
        with torch.cuda.device_of(first):
            compiled = self.load()
        if compiled is None:
            return lambda *tensors: Launch(kernel, programs, (*tensors, *rest), settings).run()
        rest += tuple(settings[name] for name in kernel.arg_names[len(arguments) :])
        # This is the call in which Triton's own launch ends, without its profiler's hooks.
        start, index = compiled.run, first.get_device()

        def launch(*tensors: Any) -> None:
            # Given a tensor, Triton would ask the driver about its address.
            addresses = [
                t if t is None or type(t) is TensorDescriptor else t.data_ptr() for t in tensors
            ]
            fixed = compiled.function, compiled.packed_metadata, None, None, None
            given = programs, 1, 1, current_stream_handle(index), *fixed, *addresses, *rest
            if current_gpu() == index:
                start(*given)
            else:
                with torch.cuda.device(index):
                    start(*given)

        return launch
