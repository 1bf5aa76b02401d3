"""Pins everything that a release has made public. Add rows, but never change or remove one."""

import functools
import inspect
import json
import pickle
import sys
from datetime import timedelta

import pytest
import torch

import accel
from accel import cli
from support.commands import run

REDUCTION = "op=SUM, group=None, *, codec=None, deterministic=None, async_op=False"
ATTENTION = (
    "q, k, v, *, is_causal=False, scale=None, output_scale=None, out_dtype=None, backend=None"
)
FUSIONS = "*, all_reduce_rms_norm=True, quantization=True, attention_quant=True"
ERROR = "message, ranks=()"
REDUCER_METHOD = "self, call, source, out"

SIGNATURES = {
    "all_reduce": f"data, {REDUCTION}",
    "all_reduce_": f"tensor, {REDUCTION}",
    "reduce_scatter": "tensor, op=SUM, group=None, *, deterministic=None, async_op=False",
    "all_gather": "tensor, group=None, *, async_op=False",
    "broadcast_": "tensor, *, group_src=0, group=None, async_op=False",
    "barrier": "group=None, *, async_op=False",
    "explain": "data, group=None, *, op=SUM, codec=None, deterministic=None,"
    " collective='all_reduce'",
    "ddp_hook": "*, codec=None, deterministic=None",
    "graph_capture": "device=None",
    "pairwise_sum": "tensors",
    "init": "timeout=None",
    "shutdown": "",
    "launch_info": "",
    "spawn": "fn, world_size, *args",
    "stateless_group": "host, port, rank, world_size, backend=None, *, timeout=TEN_MINUTES",
    "destroy_group": "group",
    "find_available_port": "",
    "AccelError": ERROR,
    "CollectiveMismatchError": ERROR,
    "CollectiveTimeoutError": ERROR,
    "PeerLostError": ERROR,
    "PlatformError": ERROR,
    "current_platform": "",
    "get_platform": "name",
    "register_platform": "name, platform",
    "select_backend": "",
    "is_torch_cuda_available": "",
    "is_torch_npu_available": "",
    "is_torch_equal_or_newer": "version",
    "Problem": "text, cure='', *, fatal=False",
    "DeviceInfo": "name, architecture=None, memory=None, dtypes=('float32',), fp8_dtype=None,"
    " capability=None",
    "Platform.attention_backends": "self",
    "symmetric_empty": "*size, dtype=None, device=None, group=None",
    "main_process_first": "group=None, *, local=False",
    "Platform.device_module": "self",
    "Platform.current_device": "self",
    "Platform.synchronize": "self, device=None",
    "Platform.empty_cache": "self",
    "Platform.memory_info": "self, device=None",
    "Platform.reset_peak_memory": "self, device=None",
    "Platform.get_rng_state": "self, device=None",
    "Platform.set_rng_state": "self, state, device=None",
    "Platform.peak_flops": "self, dtype, device=None",
    "Platform.has_architecture": "self, architecture, device=None",
    "Platform.mask_environment": "self, indices",
    "Platform.nearby_cpus": "self, device=None",
    "Platform.create_backend": "self, store, rank, size, timeout",
    "Platform.current_device_identity": "self",
    "Platform.describe_device": "self, index",
    "Platform.details": "self",
    "Platform.device_count": "self",
    "Platform.fp8_dtype": "self, device=0",
    "Platform.get_device_architecture": "self, device=0",
    "Platform.get_device_capability": "self, device=0",
    "Platform.get_device_name": "self, device=0",
    "Platform.get_device_total_memory": "self, device=0",
    "Platform.has_device_capability": "self, capability, device=0",
    "Platform.is_cpu": "self",
    "Platform.is_cuda": "self",
    "Platform.is_cuda_alike": "self",
    "Platform.is_device_capability": "self, capability, device=0",
    "Platform.is_npu": "self",
    "Platform.is_rocm": "self",
    "Platform.reducers": "self, group",
    "Platform.select_backend": "self",
    "Platform.set_device": "self, index",
    "Platform.sharing_environment": "self, rank",
    "Platform.supported_dtypes": "self, device=0",
    "Platform.unusable_reason": "self",
    "Platform.visible_devices": "self",
    "Reducer.all_reduce": REDUCER_METHOD,
    "Reducer.reduce_scatter": REDUCER_METHOD,
    "Reducer.all_gather": REDUCER_METHOD,
    "Reducer.broadcast": REDUCER_METHOD,
    "Reducer.concerns": "self, call",
    "Reducer.declines": "self, call",
    "Reducer.close": "self",
    "attention": ATTENTION,
    "select_attention_backend": ATTENTION,
    "register_attention_backend": "platform, backend",
    "AttentionBackend.run": "self, call",
    "AttentionBackend.declines": "self, call",
    "AttentionBackend.is_slower": "self, call",
    "AttentionBackend.unusable_reason": "self",
    "fusion.all_reduce_rms_norm": "x, weight, eps, *, residual=None, scale=None, out_dtype=None,"
    " group=None",
    "fusion.quantize_nvfp4": "x, scale, *, swizzle=False",
    "fusion.dequantize_nvfp4": "packed, block_scales, scale, dtype=FLOAT32, *, swizzle=False",
    "fusion.Backend": FUSIONS,
    "fusion.Backend.report": "self",
    "fusion.Pass": FUSIONS,
    "fusion.Pass.report": "self",
    "all_pairwise_sum": "tensors, group=None",
    "parallel.micro_batches": "model, count, *, seed=None, group=None",
    "parallel.clip_grad_norm_": "parameters, max_norm",
    "parallel.column_parallel_linear": "x, weight, bias=None, *, blocks, group=None",
    "parallel.row_parallel_linear": "x, weight, bias=None, *, blocks, group=None",
    "parallel.sequence_parallel_leading_matmul": "x, ws, *, fuse=True, process_group=None",
    "parallel.sequence_parallel_trailing_matmul": "x, w, *, fuse=True, process_group=None",
}

VALUES = {
    "ReduceOp.SUM.value": "sum",
    "ReduceOp.MEAN.value": "mean",
    "ReduceOp.MAX.value": "max",
    "ReduceOp.MIN.value": "min",
    "Platform.library_averages": False,
    "Platform.library_dtypes": ("float32",),
    "Platform.loopback_environment": {},
    "Platform.masks": (),
    "Reducer.collectives": ("all_reduce",),
    # A new abstract method would break every vendor's subclass.
    "Platform.__abstractmethods__": {"unusable_reason"},
    "Reducer.__abstractmethods__": {"all_reduce"},
    "AttentionBackend.__abstractmethods__": {"run"},
    "Call.__name__": "Call",
    "AccelError.__bases__": (RuntimeError,),
    "Problem.__bases__": (str,),
}

#: A command line, and the values that its options must be parsed to.
COMMANDS = {
    "bench": {"ranks": None, "dtype": "float32", "op": "sum", "rounds": 7, "json": False},
    "bench -n 3 --sizes 64,1M": {"ranks": 3, "sizes": [64, 1 << 20]},
    "bench --ranks 4 --dtype bfloat16 --op max": {"ranks": 4, "dtype": "bfloat16", "op": "max"},
    "bench --codecs fp,int4 --rounds 2 --json": {"codecs": ["fp", "int4"], "rounds": 2},
    "bench --codecs all": {"codecs": ["fp", "int8", "int6", "int4"]},
    "doctor": {"json": False, "check": False},
    "doctor --json --check": {"json": True, "check": True},
    "run torchrun -n 2 --help": {"words": ["torchrun", "-n", "2", "--help"]},
    "conformance": {"platform": None, "ranks": None, "timeout": 600},
    "conformance --platform cpu -n 2,8 -k sum": {"platform": "cpu", "ranks": [2, 8], "k": "sum"},
    "conformance --ranks 3 --out here --timeout 5": {"ranks": [3], "timeout": 5},
}

#: For each variable, values that it accepts.
VARIABLES = {
    "ACCEL_PLATFORM": ["cpu"],
    "ACCEL_ATTENTION_BACKEND": ["auto", "math", "flash"],
    "ACCEL_CHECK_CALLS": ["0", "1"],
    "ACCEL_QUICK_REDUCE": ["off", "fp", "int8", "int6", "int4"],
    "ACCEL_QUICK_REDUCE_MIN_BYTES": ["0", "4096"],
    "ACCEL_QUICK_REDUCE_MAX_BYTES": ["0", "4096"],
    "ACCEL_QUICK_REDUCE_LOSSY_BYTES": ["0", "4096"],
    "ACCEL_CPU_TRANSPORT": ["auto", "shm", "gloo"],
    "ACCEL_CPU_ISA": ["auto", "portable"],
    "ACCEL_CPU_CHUNK_BYTES": ["64", "8388608"],
    "DISABLE_FUSED_SEQUENCE_PARALLEL": ["0", "1"],
}


def lookup(name):
    """Returns the attribute of `accel` with this dotted name."""
    return functools.reduce(getattr, name.split("."), accel)


def parameters(function):
    """Returns the parameters of `function`, without their annotations."""
    return [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
    ]


def missing(names, found):
    """Returns those of the space-separated `names` that are not keys or attributes of `found`."""
    return set(names.split()) - set(found if isinstance(found, dict) else dir(found))


def test_every_exported_name_is_pinned():
    pinned = [*SIGNATURES, *VALUES]
    exported = [*accel.__all__, *(f"fusion.{name}" for name in accel.fusion.__all__)]
    unpinned = [
        name for name in exported if not any(f"{row}.".startswith(f"{name}.") for row in pinned)
    ]
    assert unpinned == []


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_gains_only_optional_parameters(name):
    constants = {"SUM": accel.ReduceOp.SUM, "TEN_MINUTES": timedelta(seconds=600)}
    constants["FLOAT32"] = torch.float32
    released = parameters(eval(f"lambda {SIGNATURES[name]}: None", constants))
    current = parameters(lookup(name))
    assert current[: len(released)] == released
    assert [added.name for added in current[len(released) :] if added.default is added.empty] == []


@pytest.mark.parametrize("name", VALUES)
def test_a_value_is_unchanged(name):
    assert lookup(name) == VALUES[name]


def test_the_errors_share_a_base():
    for name in [name for name in SIGNATURES if name.endswith("Error")]:
        error = lookup(name)("text", [2])
        assert (isinstance(error, accel.AccelError), error.ranks) == (True, (2,))


@pytest.mark.distributed(2)
def test_results_keep_their_attributes(accel_ctx):
    assert not missing("rank world_size local_rank device platform", accel_ctx)
    launch = "rank world_size local_rank local_world_size master_addr master_port launcher"
    assert not missing(launch, accel.launch_info())
    assert not missing("name device_type dist_backend", accel_ctx.platform)
    assert not missing("reducer codec declined", accel.explain(1))
    heads = torch.ones(1, 1, 1, 16)
    assert not missing("backend declined", accel.select_attention_backend(heads, heads, heads))
    assert not missing("cure fatal", accel.Problem("text"))
    assert not missing("matches", accel.fusion.Backend())
    assert not missing("matches", accel.fusion.Pass())
    with accel.graph_capture() as capture:
        assert not missing("stream check", capture)
    work = accel.barrier(async_op=True)
    assert not missing("wait result get_future is_completed", work)
    work.wait()


@pytest.mark.distributed(2, init=False)
def test_vendors_are_offered_calls_with_the_same_attributes(accel_ctx):
    seen = {}

    class Reducer(accel.Reducer):
        name = "spy"

        def declines(self, call):
            seen["collective"] = call
            return "it only looks"

        def all_reduce(self, call, source, out):
            raise AssertionError

    class Attention(accel.AttentionBackend):
        name = "spy"

        def run(self, call):
            seen["attention"] = call
            return call.q.clone()

    class Platform(accel.Platform):
        name, device_type, dist_backend = "spy", "cpu", "gloo"

        def unusable_reason(self):
            return None

        def reducers(self, group):
            return [Reducer(), *super().reducers(group)]

        def attention_backends(self):
            return [Attention()]

    accel.register_platform("spy", Platform)
    accel.init()
    heads = accel.all_reduce(torch.ones(1, 1, 1, 16))
    accel.attention(heads, heads, heads)
    assert type(seen["collective"]) is accel.Call
    assert not missing("op dtype numel deterministic codec root", seen["collective"])
    attention = "q k v is_causal scale output_scale out_dtype needs_gradient"
    assert not missing(attention, seen["attention"])


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_line_means_the_same(command):
    options = vars(cli.parse(command.split()))
    assert {name: options[name] for name in COMMANDS[command]} == COMMANDS[command]


def doctor(capsys):
    assert cli.main(["doctor", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize("turn", range(max(map(len, VARIABLES.values()))))
def test_the_variables_accept_their_values(turn, monkeypatch, capsys):
    chosen = {name: values[turn % len(values)] for name, values in VARIABLES.items()}
    for name, value in chosen.items():
        monkeypatch.setenv(name, value)
    report = doctor(capsys)
    assert report["settings"] == chosen
    assert [entry for entry in report["problems"] if "ACCEL_" in entry["problem"]] == []


def test_the_doctors_report_keeps_its_keys(monkeypatch, capsys):
    monkeypatch.setenv("ACCEL_NO_SUCH_SETTING", "1")
    report = doctor(capsys)
    assert not missing("accel python torch platform platforms launcher settings problems", report)
    assert not missing("version imports error", report["torch"])
    assert not missing("problem cure", report["problems"][0])
    assert not missing("cuda rocm npu cpu", report["platforms"])
    cpu = report["platforms"]["cpu"]
    platform = "available reason cure masks details devices attention device_type backend"
    assert not missing(platform, cpu)
    device = "index physical name architecture memory dtypes fp8_dtype capability"
    assert not missing(device, cpu["devices"][0])


@pytest.mark.slow
def test_the_benchmarks_report_keeps_its_keys():
    options = "--sizes 64 --rounds 1 --codecs int8 --json"
    report = json.loads(run(sys.executable, "-m", "accel", "bench", *options.split()).stdout)
    assert not missing("ranks dtype op device torch_backend host results", report)
    assert not missing("processor cores accel torch", report["host"])
    (row,) = report["results"]
    times = "accel_us accel_gb_per_s torch_us torch_gb_per_s speedup"
    assert not missing(f"bytes reducer codec error codecs {times}", row)
    assert not missing("reducer codec error us speedup", row["codecs"][0])


def test_the_pytest_plugin_keeps_its_marks_and_options(pytestconfig):
    marks = dict.fromkeys(line.partition("(")[0] for line in pytestconfig.getini("markers"))
    assert not missing("runs_on require_distributed needs distributed", marks)
    options = "accel_platform accel_timeout accel_max_ranks accel_max_groups"
    assert not missing(options, pytestconfig.option)
    for name in ("accel_timeout", "accel_max_ranks", "accel_max_groups", "accel_preload"):
        assert pytestconfig.getini(name) is not None


@pytest.mark.runs_on(["cpu"])
@pytest.mark.require_distributed(n=2)
@pytest.mark.needs(platform="cpu", capability=None, architecture=None, dtype="float32", torch="2.9")
@pytest.mark.distributed(world_size=2, timeout=120, init=True, fresh=False)
def test_the_marks_keep_their_arguments(accel_ctx):
    assert accel_ctx.world_size == 2


def test_values_that_0_1_0_pickled_still_load():
    """A user's checkpoint may hold these values, and a pickle names their classes' modules."""
    pickled = (
        b"\x80\x02(caccel.ops\nReduceOp\nX\x04\x00\x00\x00mean\x85Rcaccel.devices\nDeviceInfo\n)"
        b"\x81}(X\x04\x00\x00\x00nameX\x04\x00\x00\x00H100X\x0c\x00\x00\x00architectureNX\x06\x00"
        b"\x00\x00memoryNX\x06\x00\x00\x00dtypesX\x07\x00\x00\x00float32\x85X\t\x00\x00\x00fp8_dtyp"
        b"eNX\n\x00\x00\x00capabilitycaccel.devices\nCapability\nK\tK\x00\x86\x81ubcaccel.problem\n"
        b"Problem\nX\x06\x00\x00\x00masked\x85\x81}(X\x04\x00\x00\x00cureX\n\x00\x00\x00Unmask it.X"
        b"\x05\x00\x00\x00fatal\x89ubcaccel.errors\nPeerLostError\nX\x04\x00\x00\x00lost\x85R}X\x05"
        b"\x00\x00\x00ranksK\x01\x85sbt."
    )
    op, device, problem, error = pickle.loads(pickled)
    assert op is accel.ReduceOp.MEAN
    assert device == accel.DeviceInfo("H100", capability=(9, 0))
    assert (problem, problem.cure) == ("masked", "Unmask it.")
    assert (type(error), error.ranks) == (accel.PeerLostError, (1,))
