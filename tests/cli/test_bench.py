"""Tests the reports, result checks and options of `accel bench`. No test measures speed."""

import argparse
import json
import sys

import pytest
import torch

import accel
from accel.base import settings
from accel.cli import bench, main, thresholds, timing
from accel.cli.bench_options import COLLECTIVES, add_to, format_size, parse_names, parse_sizes
from support.accelerators import needs_gpu
from support.commands import run, torchrun
from support.ranks import given, on

pytestmark = pytest.mark.slow

QUICK = ["bench", "--sizes", "64,300K", "--rounds", "1"]


def test_it_starts_its_own_ranks_and_prints_json():
    output = run(
        sys.executable,
        "-m",
        "accel",
        *QUICK,
        "-n",
        "3",
        "--dtype",
        "bfloat16",
        "--json",
        "--codecs",
        "fp,INT4",
    )
    report = json.loads(output.stdout)
    assert (report["ranks"], report["dtype"]) == (3, "bfloat16")
    assert [row["bytes"] for row in report["results"]] == [64, 300 << 10]
    for row in report["results"]:
        assert row["reducer"] == "shm"
        assert row["speedup"] == pytest.approx(row["torch_us"] / row["accel_us"])
        assert row["accel_gb_per_s"] == pytest.approx(row["bytes"] / row["accel_us"] / 1000)
    lossless, lossy = report["results"][1]["codecs"]
    assert [(way["codec"], way["reducer"]) for way in (lossless, lossy)] == [
        ("fp", "shm"),
        ("int4", "codec"),
    ]
    assert 0 < lossless["error"] < 0.003 < 0.1 < lossy["error"] < 0.126
    assert report["quick_reduce_settings"] == {}
    assert "\n# Quick-reduce did not run" in bench._table(report)


@needs_gpu
@pytest.mark.distributed(2, fresh=True)
@on("nccl")
@given(TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1")
def test_on_a_gpu_it_also_times_graphs_and_symmetric_memory(rank, accel_ctx):
    parser = argparse.ArgumentParser()
    add_to(parser)
    options = parser.parse_args(["--sizes", "16K", "--rounds", "1", "--codecs", "fp,int8"])
    with torch.device("cpu"):
        report = bench._measure(accel_ctx, options)
    print(table := bench._table(report))
    (row,) = report["results"]
    assert [way["name"] for way in row["torch_symmetric"]] == ["one-shot", "two-shot"]
    for way in row["codecs"]:
        assert way["captured_speedup"] == pytest.approx(
            row["torch_captured_us"] / way["captured_us"]
        )
    assert list(report["captured_quick_reduce_settings"]) == ["fp", "int8"]
    assert "# Settings that these captured calls support" in table


def test_a_codec_that_does_not_fit_the_op(capsys):
    assert main(["bench", "--codecs", "all", "--op", "max"]) == 1
    assert "SUM and MEAN only" in capsys.readouterr().err


def test_under_torchrun_one_rank_prints_the_table():
    title, header, *rows, _ = torchrun(2, "-m", "accel", *QUICK, "--op", "MAX").stdout.splitlines()
    assert "MAX of float32, 2 ranks" in title
    assert "gloo us" in header
    assert [row.split()[:3] for row in rows] == [["64", "B", "shm"], ["300", "KiB", "shm"]]


@pytest.mark.distributed(2)
def test_a_wrong_result_on_one_rank_fails_all(accel_ctx, monkeypatch):
    def wrong(tensor, op, codec):
        return accel.all_reduce_(tensor, op).add_(accel_ctx.rank)

    monkeypatch.setattr(bench, "all_reduce_", wrong)
    options = argparse.Namespace(sizes=[64], dtype="float32", op="sum", rounds=1, codecs=[])
    options.collectives = ["all_reduce"]
    with pytest.raises(accel.AccelError, match=r"^all_reduce of 64 B gave a wrong result$"):
        bench._measure(accel_ctx, options)


@pytest.mark.distributed(3)
def test_the_other_collectives_and_mean(accel_ctx, monkeypatch):
    options = argparse.Namespace(sizes=[4100], dtype="float32", op="mean", rounds=1, codecs=[])
    options.collectives = parse_names(COLLECTIVES, " All ")
    report = bench._measure(accel_ctx, options)
    rows = [(row["collective"], row["bytes"], row["reducer"]) for row in report["results"]]
    assert rows == list(zip(COLLECTIVES, (4100, 4104, 4104, 4100), ["shm"] * 4, strict=True))
    assert "\nreduce_scatter MEAN of float32, 3 ranks" in bench._table(report)
    for name in ("reduce_scatter", "all_gather", "broadcast_"):
        right, options.collectives = getattr(bench, name), [name.strip("_")]
        with monkeypatch.context() as patch:
            patch.setattr(bench, name, lambda *given, right=right: right(*given) + accel_ctx.rank)
            with pytest.raises(
                accel.AccelError, match=f"^{name.strip('_')} of 4100 B gave a wrong"
            ):
                bench._measure(accel_ctx, options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--op", "mean", "--dtype", "int32"], "floating-point dtype, not int32"),
        (["--collectives", "All-Gather broadcast", "--codecs", "fp"], "only all_reduce has codecs"),
    ],
)
def test_options_that_do_not_fit_together(capsys, options, words):
    assert main(["bench", *options]) == 1
    assert words in capsys.readouterr().err


def test_ranks_get_different_data():
    first, second = (timing.rank_data(rank, 100_000, torch.float32) for rank in (0, 1))
    assert first.shape == (100_000,)
    assert (first != second).float().mean() > 0.99


def test_sizes():
    assert parse_sizes("64, 4k,4KB,16 MiB,1G") == [64, 4096, 4096, 16 << 20, 1 << 30]
    assert list(map(format_size, (64, 4096, 4100, 1 << 20))) == ["64 B", "4 KiB", "4100 B", "1 MiB"]


@pytest.mark.parametrize("option", [["--sizes", "4X"], ["--sizes", "0"], ["-n", "0"]])
def test_bad_options_are_named(capsys, option):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *option])
    assert repr(option[1]) in capsys.readouterr().err


def test_a_size_that_does_not_fit_the_dtype(capsys):
    assert main(["bench", "--sizes", "6"]) == 1
    assert "6 bytes is not a whole number of float32" in capsys.readouterr().err


def measured(**speedups):
    """Returns a report's rows for sizes of 1, 2, 3... KiB. A speed-up of None fell back."""
    return [
        {
            "bytes": size << 10,
            "codecs": [
                {
                    "codec": codec,
                    "speedup": gain or 9,
                    "reducer": "quick-reduce" if gain else "codec",
                }
                for codec, gain in zip(speedups, gains, strict=True)
            ],
        }
        for size, gains in enumerate(zip(*speedups.values(), strict=True), 1)
    ]


@pytest.mark.parametrize(
    ("speedups", "right"),
    [
        # The right values are the codec, and the least, the greatest and the least lossy KiB.
        ({"fp": [0.5, 2, 1.5, 1.04]}, ("fp", 2, 3, 2048)),
        ({"fp": [1.2, 0.99, 2, 2]}, ("fp", 3, 4, 2048)),
        ({"fp": [0.9, 2, 1.5, 0.9], "int4": [0.5, 1.9, 1.6, 3]}, ("int4", 2, 4, 3)),
        ({"int8": [0.5, 2, 2]}, ("int8", 2, 3, 2)),
        ({"fp": [2, 2], "int8": [1, 0.5]}, None),
    ],
)
def test_the_printed_settings_select_the_sizes_that_were_faster(monkeypatch, speedups, right):
    script = thresholds.lines(thresholds.supported(measured(**speedups)[::-1]))[-1]
    for line in run("sh", "-c", f"{script}\nenv").stdout.splitlines():
        if line.startswith("ACCEL_QUICK_REDUCE"):
            monkeypatch.setenv(*line.split("="))
    found = settings.quick_reduce()
    if right is None:
        assert found.codec is None
        assert script.endswith("# int8 was not faster at any size")
    else:
        sizes = found.min_bytes, found.max_bytes, found.lossy_bytes
        assert (found.codec, *(size / 1024 for size in sizes)) == right


def test_a_fallback_supports_no_settings():
    assert thresholds.supported(measured(fp=[None], int8=[None])) == {}
