"""A model over 2 GB: the time and the peak memory that it takes to quantize."""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.cost import CommandError, cost_of
from benchmarks.graphs import matmul_chain, noise
from benchmarks.markdown import print_machine, print_table
from benchmarks.runtimes import open_runner, sqnr_db
from benchmarks.tools import NO_DATA, run_tool
from benchmarks.workspace import folder, megabytes, save_samples

RECIPES = ("dynamic", "weight_only", "int4", "default")
ROWS_PER_SAMPLE = 8
SAMPLES = 16


def rows(home: Path, recipes: Sequence[str], layers: int, width: int) -> Iterator[Sequence[object]]:
    shape = (ROWS_PER_SAMPLE, width)
    model = matmul_chain(home / "float.onnx", layers, shape)
    samples = save_samples(noise(shape, SAMPLES), home / "calibration")
    (unseen,) = noise(shape, 1, seed=2)
    expected = open_runner(model, 1)(unseen)
    yield "float", f"{megabytes(model):.0f}"
    for recipe in recipes:
        out = home / f"{recipe}.onnx"
        tool, data = ("quantkit", samples) if recipe == "default" else (f"quantkit {recipe}", NO_DATA)
        try:
            cost = run_tool(tool, model, data, out)
        except CommandError as error:
            yield recipe, f"failed: {error}"
            continue
        yield (
            recipe,
            f"{megabytes(out):.0f}",
            f"{sqnr_db(out, [unseen], [expected]):.1f}",
            f"{cost.seconds:.0f}",
            f"{cost.cpu_seconds:.0f}",
            f"{cost.peak_mb:.0f}",
            f"{cost.peak_mb / megabytes(model):.2f}x",
        )


def decoder_rows(
    home: Path, recipes: Sequence[str], model: Path, text: Path, windows: int | None
) -> Iterator[Sequence[object]]:
    size = megabytes(model / "model.onnx")
    yield "float", f"{size:.0f}"
    for recipe in recipes:
        out, count = home / f"as_{recipe}", ("--count", windows) if windows else ()
        command = Path(sys.executable).with_name("quantkit"), "quantize", model, "--data", text, "--quiet"
        cost = cost_of(*command, "--recipe", recipe, "-o", out, *count)
        figures = (f"{figure:.0f}" for figure in (cost.seconds, cost.cpu_seconds, cost.peak_mb))
        yield recipe, f"{megabytes(out / 'model.onnx'):.0f}", "", *figures, f"{cost.peak_mb / size:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--width", type=int, default=14000)
    parser.add_argument("--decoder", nargs=2, type=Path, metavar=("FOLDER", "TEXT"), help="in place of random weights")
    parser.add_argument("--windows", type=int, help="of that text")
    options = parser.parse_args()
    print_machine("onnxruntime")
    header = ("Recipe", "File, MB", "SQNR, dB", "Seconds", "CPU seconds", "Peak memory, MB", "Peak over float file")
    with tempfile.TemporaryDirectory(dir=folder()) as home:
        if options.decoder:
            print_table(header, decoder_rows(Path(home), options.recipes, *options.decoder, options.windows))
        else:
            print_table(header, rows(Path(home), options.recipes, options.layers, options.width))


if __name__ == "__main__":
    main()
