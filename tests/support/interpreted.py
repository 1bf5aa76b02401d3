"""A platform that runs accel's GPU kernels on the CPU, under Triton's interpreter.

Shared mappings of host memory stand in for the GPU memory that peers map from each other. Call
`install` on each rank before `accel.init`.
"""

import contextlib
import ctypes
import functools
import inspect
import mmap
import os
import sys
import tempfile
import threading
from concurrent import futures

import torch

import accel
from accel.backends.generic import accelerator
from accel.backends.gpu.attention import fused, quantizer
from accel.backends.gpu.ipc.links import Links
from accel.backends.gpu.library.reducers import GpuLibraryReducer, GpuOrderedReducer
from accel.backends.gpu.quick.reducer import QuickReducer
from support import patches

#: The fault to simulate on this rank: "has no peer access", "has no link", "refuses to map",
#: "loses writes" or None.
defect = None
#: This rank's open mappings, by address. Tests check that none is left after a shutdown.
mappings = {}


class Memory:
    """A stand-in for `PeerMemory`. The buffer is a temporary file, and its handle a /proc path."""

    target = "interpreter"

    def allocate(self, nbytes):
        with tempfile.TemporaryFile() as file:  # conda's Python has no memfd_create
            self._file = os.dup(file.fileno())
        os.ftruncate(self._file, nbytes)
        return self.open(self.export(None))

    def export(self, address):
        return f"/proc/{os.getpid()}/fd/{self._file}".encode()

    def open(self, handle):
        is_own = handle == self.export(None)
        if defect == "refuses to map" and not is_own:
            raise accel.PlatformError("invalid device handle")
        private = defect == "loses writes" and not is_own
        with open(handle, "r+b") as file:
            mapping = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE if private else mmap.MAP_SHARED)
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        mappings[address] = mapping
        return address

    def close(self, address):
        mappings.pop(address).close()

    def free(self, address):
        self.close(address)
        os.close(self._file)


class Device:
    """A stand-in for `accel.backends.gpu.ipc.device.Device`, whose methods it mirrors."""

    torch_device, uuid, processors = torch.device("cpu"), "", 0.5
    supports_pdl = False
    setup_stream = after_last_call = contextlib.nullcontext

    def __init__(self):
        self.memory = Memory()
        self._copies = []

    def can_reach(self, uuid):
        return defect != "has no peer access"

    def zero(self, address, nbytes):
        ctypes.memset(address, 0, nbytes)

    def synchronize(self):
        pass

    def while_current(self, function, *arguments):
        function(*arguments)

    def launch_in_order(self, launch, *tensors):
        launch(*tensors)

    def bytes_at(self, address, nbytes):
        return torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=torch.uint8)

    def copy_async(self, out, address):
        """Queues a copy from `address` to `out`, and returns a function that waits for it.

        A real side stream may copy at any time before the wait. So if the source changes in
        between, which would be a race on a GPU, `out` is filled with NaN.
        """
        self._copies.append(copy := (out, address, ctypes.string_at(address, out.nbytes)))

        def wait():
            while any(queued is copy for queued in self._copies):
                to, source, early = self._copies.pop(0)
                is_steady = ctypes.string_at(source, to.nbytes) == early
                ctypes.memmove(
                    to.data_ptr(), early if is_steady else b"\xff" * to.nbytes, to.nbytes
                )

        return wait


class Platform(accel.Platform):
    """Offers quick-reduce and the Triton attention kernels for CPU tensors."""

    name, device_type, dist_backend = "interpreted", "cpu", "gloo"

    def unusable_reason(self):
        return None

    def visible_devices(self):
        return [0]

    def describe_device(self, index):
        return accel.DeviceInfo(name="interpreter", dtypes=("bfloat16",), fp8_dtype="float8_e4m3fn")

    def attention_backends(self):
        return [fused.TritonAttention(self), *super().attention_backends()]

    quantize_heads = quantizer.quantize_heads
    _encode_nvfp4 = staticmethod(quantizer.encode_nvfp4)

    def _multiply_blocks(self, *tensors):
        from accel.backends.gpu.matmul import launches

        launches.multiply(*tensors)

    def reducers(self, group):
        links = Links(str(group.rank()), [] if defect == "has no link" else list("01234567"))
        quick = functools.partial(QuickReducer, open_device=Device, links=links)
        return accelerator.reducers(self, group, [quick], [GpuOrderedReducer], GpuLibraryReducer)


def install():
    """Switches Triton to its interpreter, and registers the platform "interpreted".

    It also shrinks the kernels' sizes, so that small tensors take several programs and rounds. None
    of this can be undone, so call it only on a rank that is not reused.
    """
    os.environ["TRITON_INTERPRET"] = "1"
    # The fork server has already imported Triton, for torch's compiler, without the interpreter.
    for name in [name for name in sys.modules if name.partition(".")[0] == "triton"]:
        if not name.startswith("triton._C"):
            del sys.modules[name]

    from accel.backends.gpu.quick import device_norm

    _mend_the_interpreter()
    _run_side_by_side(device_norm.add_rms_norm)
    patches.shrink_gpu_kernels()
    accel.register_platform("interpreted", Platform)


def _run_side_by_side(kernel):
    """Makes the interpreter run each of `kernel`'s programs on a thread of its own.

    The interpreter normally runs one program after another. That would deadlock a kernel whose
    programs wait for each other.
    """
    from triton.runtime import interpreter

    body, builder, place = kernel.rewrite(), interpreter.interpreter_builder, threading.local()
    type(builder).grid_idx = property(
        lambda _: place.index, lambda _, index: setattr(place, "index", index)
    )

    def program(index, arguments):
        builder.grid_idx = index, 0, 0
        body(**arguments)

    def all_programs(**arguments):
        if builder.grid_idx[0] == 0:
            with futures.ThreadPoolExecutor(count := builder.grid_dim[0]) as pool:
                list(pool.map(program, range(count), [arguments] * count))

    stand_in = functools.update_wrapper(functools.partial(all_programs), body)
    stand_in.__signature__, stand_in.__globals__ = inspect.signature(body), body.__globals__
    kernel.rewrite = lambda: stand_in


def _mend_the_interpreter():
    """Patches the interpreter where its results differ from a GPU's, or where it is too slow."""
    import numpy as np
    import triton.language as tl
    from triton.runtime import interpreter

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    splat, fp_to_fp = builder.create_splat, builder.create_fp_to_fp
    dot, cast, reduce = builder.create_dot, builder.cast_impl, interpreter.ReduceOps.apply_impl

    def cast_to_nearest(self, source, kind):
        if (source.dtype.scalar, kind.scalar) == (tl.float32, tl.bfloat16):
            narrow = torch.from_numpy(source.data.copy()).bfloat16()
            return handle(narrow.view(torch.uint16).numpy(), tl.bfloat16)
        if (source.dtype.scalar, kind.scalar) == (tl.bfloat16, tl.float32):
            return handle(
                (source.data.view(np.uint16).astype(np.uint32) << 16).view(np.float32), tl.float32
            )
        return cast(self, source, kind)

    def narrow_to_nearest(self, source, kind, rounding):
        if kind.scalar == tl.float8e4nv:
            narrow = torch.from_numpy(source.data.copy()).to(torch.float8_e4m3fn)
            return handle(narrow.view(torch.uint8).numpy(), tl.float8e4nv)
        return fp_to_fp(self, source, kind, rounding)

    def dot_of_bfloat16(self, a, b, *others):
        """Widens bfloat16 operands first. The interpreter would multiply their bit patterns."""
        a, b = (cast_to_nearest(self, t, tl.float32) for t in (a, b))
        return dot(self, a, b, *others)

    def splat_as_it_is(self, kind, value):
        """Keeps a comparison of two scalars boolean. The interpreter gives it the scalars' type."""
        return splat(self, kind, handle(value.data, tl.int1) if value.data.dtype == bool else value)

    def fused_multiply_add(self, x, y, z):
        return handle((x.data.astype(np.float64) * y.data + z.data).astype(np.float32), tl.float32)

    def reduce_at_once(self, inputs):
        """Finds a minimum or maximum in NumPy. The interpreter makes a Python call per value."""
        ufunc = {"least": np.minimum, "greatest": np.maximum}.get(self.combine_fn.fn.__name__)
        if ufunc is None:
            return reduce(self, inputs)
        return self.to_tensor(ufunc.reduce(inputs[0].handle.data, self.axis), inputs[0].dtype)

    def with_index_of_one_value(tensor, scope, patch=interpreter._patch_lang_tensor):
        """Fixes `__index__`. Triton 3.6 calls `int` on an array, which NumPy 2.4 rejects."""
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    builder.cast_impl, builder.create_fma = cast_to_nearest, fused_multiply_add
    builder.create_splat, builder.create_fp_to_fp = splat_as_it_is, narrow_to_nearest
    builder.create_dot, interpreter.ReduceOps.apply_impl = dot_of_bfloat16, reduce_at_once
    interpreter._patch_lang_tensor = with_index_of_one_value
    np.seterr(all="ignore")
