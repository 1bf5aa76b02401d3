"""Turns the results of peers.py into the tables of docs/performance.md, and the README's plot."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from accel.cli.bench_options import format_size

Cell = dict[str, Any]

PEERS = ("gloo", "mpi", "intel-mpi", "deepspeed")
LABELS = {
    "accel": "`accel.all_reduce_`",
    "accel-dist": "`dist.all_reduce`",
    "accel-symmetric": "on `symmetric_empty`",
    "mpi": "Open MPI",
    "intel-mpi": "Intel MPI",
    "deepspeed": "DeepSpeed",
    "gloo": "gloo",
    "copy": "`copy_`",
}
COLOURS = {
    "accel": "#0072B2",
    "accel-dist": "#56B4E9",
    "accel-symmetric": "#000000",
    "mpi": "#E69F00",
    "intel-mpi": "#D55E00",
    "deepspeed": "#009E73",
    "gloo": "#777777",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--plot", type=Path, help="where to write the plot")
    options = parser.parse_args()
    cells = json.loads(options.results.read_text())["cells"]
    print(summary(cells), table(cells), sep="\n\n")
    if options.plot:
        plot(cells, options.plot)


def leads(cells: list[Cell], ours: str) -> list[float]:
    """Returns the speed-up of `ours` over the fastest other library, wherever it was measured."""
    return [
        min(cell["us"][peer] for peer in PEERS if peer in cell["us"]) / cell["us"][ours]
        for cell in cells
        if ours in cell["us"]
    ]


def ratios(cells: list[Cell], over: str, under: str) -> list[float]:
    """Returns the time of `over` divided by that of `under`, for each measurement that has both."""
    return [c["us"][over] / c["us"][under] for c in cells if {over, under} <= c["us"].keys()]


def summary(cells: list[Cell]) -> str:
    large = [cell for cell in cells if cell["bytes"] >= 1 << 20]
    rows = {
        "Fastest peer / `accel.all_reduce_`": leads(cells, "accel"),
        "Fastest peer / `dist.all_reduce`": leads(cells, "accel-dist"),
        "Fastest peer / `symmetric_empty`, from 1 MiB": leads(large, "accel-symmetric"),
        "gloo / `accel.all_reduce_`": ratios(cells, "gloo", "accel"),
    }
    lines = ["| Ratio of times | Geometric mean | Lowest | Highest |", "|---|--:|--:|--:|"]
    lines += [
        f"| {name} | {statistics.geometric_mean(all_):.2f} | {min(all_):.2f} | {max(all_):.2f} |"
        for name, all_ in rows.items()
        if all_
    ]
    return "\n".join(lines)


def table(cells: list[Cell]) -> str:
    names = [name for name in LABELS if any(name in cell["us"] for cell in cells)]
    header = [
        "Ranks x threads",
        "dtype",
        "Size",
        *(LABELS[name] for name in names),
        "Fastest peer / accel",
    ]
    rows = [header, ["--:"] * len(header)]
    for cell in cells:
        times = [format_time(cell["us"].get(name)) for name in names]
        where = [shape_of(cell), cell["dtype"], format_size(cell["bytes"])]
        rows.append([*where, *times, f"{leads([cell], 'accel')[0]:.2f}"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def shape_of(cell: Cell) -> str:
    return f"{cell['ranks']} x {cell.get('threads', 1)}"


def format_time(us: float | None) -> str:
    return "" if us is None else f"{us:,.{1 if us < 100 else 0}f}"


def plot(cells: list[Cell], path: Path) -> None:
    from matplotlib.figure import Figure

    counts = sorted({cell["ranks"] for cell in cells})
    figure = Figure(figsize=(3.7 * len(counts), 3.9), layout="constrained")
    panels = figure.subplots(1, len(counts), sharey=True, squeeze=False)[0]
    for axes, ranks in zip(panels, counts, strict=True):
        row = [cell for cell in cells if cell["ranks"] == ranks and cell["dtype"] == "float32"]
        sizes = [format_size(cell["bytes"]).replace(" ", "\n") for cell in row]
        for name, colour in COLOURS.items():
            if times := ratios(row, name, "accel"):
                axes.plot(
                    sizes,
                    times,
                    "o-",
                    color=colour,
                    label=LABELS[name].replace("`", ""),
                    markersize=4,
                )
        axes.set(title=f"{shape_of(row[0])} ranks x threads, float32", yscale="log")
        axes.set_yticks(
            [0.3, 1, 2, 5, 10, 100, 1000], ["0.3x", "1x", "2x", "5x", "10x", "100x", "1000x"]
        )
        axes.minorticks_off()
        axes.grid(axis="y", alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Time relative to accel (lower is faster)")
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=7, frameon=False
    )
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
