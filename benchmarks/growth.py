"""How quantkit's time and memory grow with the samples and with the layers."""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

from benchmarks.cost import Cost
from benchmarks.graphs import conv_chain, dense_layers, function_calls, noise, residual_blocks
from benchmarks.markdown import print_machine, print_table
from benchmarks.tools import run_tool
from benchmarks.workspace import folder, save_samples
from quantkit.recipe.settings import RangeMethod

MAP = (1, 64, 28, 28)
MAP_OF_4_MB = (1, 16, 256, 256)
LAYERS = 20
SAMPLES = 32


def more_samples_and_layers(home: Path) -> Iterator[Sequence[object]]:
    def cost(tool: str, layers: int, samples: int) -> Cost:
        model = conv_chain(home / "float.onnx", layers, MAP)
        return run_tool(tool, model, save_samples(noise(MAP, samples), home / "samples"), home / "out.onnx")

    for recipe, tool in (("default", "quantkit"), ("minmax", "quantkit minmax")):
        base = cost(tool, LAYERS, SAMPLES)
        yield _row(f"{recipe}: {SAMPLES} to {10 * SAMPLES} samples", base, cost(tool, LAYERS, 10 * SAMPLES))
        yield _row(f"{recipe}: {LAYERS} to {10 * LAYERS} layers", base, cost(tool, 10 * LAYERS, SAMPLES))


def deeper_graphs(home: Path) -> Iterator[Sequence[object]]:
    """Their layers are small, so that the work on the graph shows."""
    kinds = (
        ("residual blocks", residual_blocks, 20, (1, 16, 8, 8)),
        ("small dense layers", dense_layers, 200, (1, 16)),
        ("calls of a local function", function_calls, 600, (1, 16)),
    )
    for parts, build, count, shape in kinds:
        data = save_samples(noise(shape, SAMPLES), home / "samples")
        small, large = (
            run_tool("quantkit", build(home / "float.onnx", size, shape), data, home / "out.onnx")
            for size in (count, 10 * count)
        )
        yield _row(f"default: {count} to {10 * count:,} {parts}", small, large)


def more_large_samples(home: Path) -> Iterator[Sequence[object]]:
    model = conv_chain(home / "float.onnx", 1, MAP_OF_4_MB, kernel=1)
    folders = [save_samples(noise(MAP_OF_4_MB, count), home / f"{count} samples") for count in (10, 500)]
    for method in get_args(RangeMethod):
        costs = (run_tool(f"quantkit {method} ranges", model, data, home / "out.onnx") for data in folders)
        yield _row(f"{method}: 10 to 500 samples of 4 MB", *costs)


def _row(label: str, small: Cost, large: Cost) -> Sequence[object]:
    return (
        label,
        f"{small.cpu_seconds:.1f} to {large.cpu_seconds:.1f}",
        f"{large.cpu_seconds / small.cpu_seconds:.1f}x",
        f"{small.peak_mb:.0f} to {large.peak_mb:.0f}",
        f"{large.peak_mb / small.peak_mb:.2f}x",
    )


PARTS = {"tenfold": more_samples_and_layers, "depth": deeper_graphs, "ranges": more_large_samples}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS])
    options = parser.parse_args()
    print_machine("onnxruntime")
    for part in options.parts:
        with tempfile.TemporaryDirectory(dir=folder()) as home:
            print_table(("Change", "CPU seconds", "Growth", "Peak memory, MB", "Growth"), PARTS[part](Path(home)))


if __name__ == "__main__":
    main()
