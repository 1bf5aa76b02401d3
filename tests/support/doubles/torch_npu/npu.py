"""A stand-in for `torch.npu`, with only the public names that accel may use.

test_npu_wheel.py checks each of them against the real torch_npu, so every other name here, even an
import, starts with an underscore. DOUBLE_NPUS sets the number of devices, DOUBLE_UUID their
UUID, DOUBLE_CHIP their name, and DOUBLE_MASKS the variables that hide them.
"""

import collections as _collections
import contextlib as _contextlib
import os as _os
import types as _types

import torch as _torch

_INSTALLED = int(_os.environ.get("DOUBLE_NPUS", "8"))
_MASKS = _os.environ.get("DOUBLE_MASKS", "ASCEND_RT_VISIBLE_DEVICES").split()
_MEMORY = 61 << 30
_current = 0
#: By device: the bytes in tensors now, at most, and in the allocator's cache; the random generator.
_allocated, _peak, _cached = (_collections.Counter() for _ in range(3))
_generators = _collections.defaultdict(_torch.Generator)
_started = False
#: The devices whose current streams are being captured.
_capturing = set()
_ADD_RMS_NORM = (
    "npu::npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06)"
    " -> (Tensor, Tensor, Tensor)"
)
_ATTENTION = (
    "npu::npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num,"
    " str input_layout, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None,"
    " float scale=1., float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647,"
    " int inner_precise=0, int[]? prefix=None, int[]? actual_seq_qlen=None,"
    " int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True,"
    ' bool sync=False, str softmax_layout="", Tensor? sink=None, Tensor? dropout_mask=None,'
    " int seed=0, int offset=0) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)"
)
_ATTENTION_V3 = (
    "npu::npu_fusion_attention_v3(Tensor query, Tensor key, Tensor value, int head_num,"
    " str input_layout, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None,"
    " float scale=1., float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647,"
    " int inner_precise=0, SymInt[]? prefix=None, Tensor? actual_seq_qlen=None,"
    " Tensor? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True,"
    ' bool sync=False, str softmax_layout="", Tensor? sink=None)'
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)


def device_count():
    return len(_visible())


def _visible():
    masks = (_os.environ[name] for name in _MASKS if name in _os.environ)
    mask = next(masks, ",".join(map(str, range(_INSTALLED))))
    visible = []
    for entry in mask.split(","):
        if not entry.isdecimal() or int(entry) >= _INSTALLED:
            break
        visible.append(int(entry))
    return visible


def set_device(device, /):
    global _current
    _start()
    assert 0 <= device < device_count()
    _current = device


def current_device():
    _start()
    return _current


@_contextlib.contextmanager
def device(device, /):
    before = _current
    set_device(device)
    try:
        yield
    finally:
        set_device(before)


def get_device_properties(device, /):
    _start()
    physical = _visible()[device]
    uuid = _os.environ.get("DOUBLE_UUID", f"card-{physical}-uuid")
    return _types.SimpleNamespace(name=get_device_name(), total_memory=_MEMORY, uuid=uuid)


def get_device_name(device=None, /):
    _start()
    return _os.environ.get("DOUBLE_CHIP", "Ascend910B3")


def is_current_stream_capturing():
    return _current in _capturing


def is_bf16_supported():
    _start()
    return True


def get_amp_supported_dtype():
    return [_torch.float16, _torch.bfloat16]


def synchronize():
    _start()


def empty_cache():
    _cached.clear()


def mem_get_info():
    _start()
    return _MEMORY - _allocated[_current] - _cached[_current], _MEMORY


def memory_allocated():
    return _allocated[_current]


def max_memory_allocated():
    return _peak[_current]


def reset_peak_memory_stats():
    _peak[_current] = _allocated[_current]


def _count_bytes(index, nbytes):
    """Records an allocation, or for a negative `nbytes` a release into the cache."""
    _allocated[index] += nbytes
    _cached[index] = max(0, _cached[index] - nbytes)
    _peak[index] = max(_peak[index], _allocated[index])


def get_rng_state(device=None, /):
    _start()
    return _generators[device.index if device else _current].get_state()


def manual_seed(seed):
    _generators[_current].manual_seed(seed)


def set_rng_state(state, device=None, /):
    _generators[device.index if device else _current].set_state(state)


class Stream:
    """A stream whose work runs immediately. `awaited` lists the streams that it has waited for."""

    def __init__(self, device=None):
        self.awaited = []

    def wait_stream(self, stream):
        self.awaited.append(stream)

    def record_event(self):
        return _types.SimpleNamespace(stream=self, query=lambda: True)

    def wait_event(self, event):
        self.awaited.append(event.stream)

    def synchronize(self):
        self.awaited.append(self)


_streams = [Stream()]


def current_stream(device=None):
    return _streams[-1]


@_contextlib.contextmanager
def stream(stream):
    _streams.append(stream)
    try:
        yield
    finally:
        _streams.pop()


def _start():
    """Marks the runtime as initialised, so that a test can check that detection has not done so."""
    global _started
    _started = True


# torch requires these functions of every device module.


def is_available():
    _start()
    return device_count() > 0


def is_initialized():
    return _started


def manual_seed_all(seed):
    pass


def _is_in_bad_fork():
    return False
